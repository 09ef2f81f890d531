"""Draws docs/speed.svg from the first table of timings in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = re.search(r"^\| \| Sampling.*?\n\n", (DOCS / "benchmarks.md").read_text(), re.M | re.S)
    header, _, *rows = (line.strip("|").split("|") for line in table[0].strip().splitlines())
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(10, 2.1), layout="constrained")
    names = [row[0].strip().removesuffix(", layers trimmed") for row in rows]
    for column, axes in enumerate(figure.subplots(1, 3, sharey=True), 1):
        times = [float(row[column].split()[0].replace(",", "")) for row in rows]
        bars = axes.barh(names, times, color=["#792ee5", *["#aaaaaa"] * (len(rows) - 1)])
        axes.bar_label(bars, [f"{ms:,.0f} ms" for ms in times], padding=3)
        axes.set(title=header[column].strip(), xlim=(0, 1.35 * max(times)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
