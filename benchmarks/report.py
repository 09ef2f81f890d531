"""A workload's figures, as data for the JSON file and as Markdown."""

import os
import platform
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from stages import OURS, Ratio, Stage
from stopwatch import Result

Row = dict[str, Any]


def describe_machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9, 1),
        "system": platform.platform(),
    }


def current_commit() -> str | None:
    command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def make_row(stage: Stage, name: str, setting: dict[str, int], rounds: list[Result]) -> Row:
    row: Row = {"stage": stage.name, "contestant": name, "dataset": stage.dataset}
    row["ms"] = statistics.median(result["ms"] for result in rounds)
    for key in ("batch_size", "nodes", "edges"):
        if key in rounds[0]:  # matrix products have no nodes or edges
            row[key] = statistics.mean(result[key] for result in rounds)
    return row | {"setting": setting, "rounds": rounds}


def work_out(ratios: Sequence[Ratio], rows: list[Row]) -> list[Row]:
    """Those of the ratios whose two times were measured."""
    times, found = _times(rows), []
    for ratio in ratios:
        if ratio.over not in times or ratio.under not in times:
            continue
        value = times[ratio.over] / times[ratio.under]
        if ratio.at_least is not None:
            aim, met = f"at least {ratio.at_least:g}", value >= ratio.at_least
        else:
            aim, met = f"at most {ratio.at_most:g}", value <= ratio.at_most
        name = f"{_label(*ratio.over)} / {_label(*ratio.under)}"
        found.append({"ratio": name, "value": value, "aim": aim, "met": met})
    return found


def markdown(name: str, figures: dict[str, Any]) -> str:
    parts = [f"### {name}", _times_table(figures["rows"])]
    if figures["ratios"]:
        parts.append(_ratios_table(figures["ratios"]))
    if "private_gb" in figures:
        peaks = ", ".join(f"{peak:.3f}" for peak in figures["private_gb"])
        parts.append(f"The loader's peak private memory by epoch, GB: {peaks}")
    return "\n\n".join(parts)


def _times_table(rows: list[Row]) -> str:
    times, lines = _times(rows), []
    for row in rows:
        rounds = [result["ms"] for result in row["rounds"]]
        spread = f"{row['ms']:,.1f} ({min(rounds):,.1f} to {max(rounds):,.1f})"
        lead = "" if row["contestant"] == OURS else f"{row['ms'] / times[row['stage'], OURS]:.2f}x"
        work = [
            f"{row[key]:,.0f}" if key in row else "" for key in ("batch_size", "nodes", "edges")
        ]
        setting = ", ".join(map(str, row["setting"].values())) or "defaults"
        lines.append([row["stage"], row["contestant"], spread, lead, *work, setting])
    header = ["Stage", "Loader", "ms per batch (range)", "Ours is", "Seeds", "Nodes", "Edges"]
    return _table([*header, "Workers, threads"], lines)


def _ratios_table(ratios: list[Row]) -> str:
    lines = [
        [r["ratio"], f"{r['value']:.2f}", r["aim"], "yes" if r["met"] else "no"] for r in ratios
    ]
    return _table(["Ratio of times", "Measured", "Aim", "Met"], lines)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def _times(rows: list[Row]) -> dict[tuple[str, str], float]:
    return {(row["stage"], row["contestant"]): row["ms"] for row in rows}


def _label(stage: str, contestant: str) -> str:
    return stage if contestant == OURS else f"{stage} by {contestant}"
