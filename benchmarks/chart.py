"""Draws docs/speed.svg from the standard workload's times."""

import argparse
import json
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from stages import GRAPHBOLT, OURS, PYG, TUNED

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {"sample": "Sampling", "fetch": "With fetching", "train": "Training step"}
NAMES = {
    OURS: "lightning_gnn",
    GRAPHBOLT: "GraphBolt 2.1 as installed",
    TUNED: "GraphBolt 2.1, allocator tuned",
    PYG: "PyG with pyg-lib 0.4",
}

Times = dict[str, list[float]]  # each loader's milliseconds, in the order of TITLES


def from_docs() -> Times:
    table = re.search(r"^\| \| Sampling.*?\n\n", (DOCS / "benchmarks.md").read_text(), re.M | re.S)
    if not table:
        raise SystemExit("docs/benchmarks.md has no table `| | Sampling`. Give a results file.")
    times = {}
    for line in table[0].strip().splitlines()[2:]:
        name, *cells = line.strip("|").split("|")
        name = name.strip().removesuffix(", layers trimmed")
        times[name] = [float(cell.split()[0].replace(",", "")) for cell in cells[: len(TITLES)]]
    return times


def from_results(path: Path) -> Times:
    times: Times = {}
    for row in json.loads(path.read_text())["workloads"]["standard"]["rows"]:
        if row["stage"] in TITLES:
            times.setdefault(NAMES[row["contestant"]], []).append(row["ms"])
    return times


def draw(times: Times, path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(10, 2.1), layout="constrained")
    colours = ["#792ee5", *["#aaaaaa"] * (len(times) - 1)]
    panels = figure.subplots(1, len(TITLES), sharey=True)
    for axes, title, column in zip(panels, TITLES.values(), zip(*times.values())):
        bars = axes.barh(list(times), column, color=colours)
        axes.bar_label(bars, [f"{ms:,.0f} ms" for ms in column], padding=3)
        axes.set(title=title, xlim=(0, 1.35 * max(column)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", nargs="?", type=Path, help="compare.py's JSON, in place of the docs' first table"
    )
    parser.add_argument("--output", type=Path, default=DOCS / "speed.svg")
    args = parser.parse_args()
    draw(from_results(args.results) if args.results else from_docs(), args.output)


if __name__ == "__main__":
    main()
