"""What a column of times counts in. A seed's time is compared with those of other tables."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from lightning_gnn.errors import InputError

if TYPE_CHECKING:
    from lightning_gnn.graph.graph import Graph

DATES = "dates"  # microseconds since 1970
NUMBERS = "whole numbers"  # of no unit that can be told
SMALL_NUMBERS = "small whole numbers"  # the same, but too small for any Unix unit
# The sizes that real times have in each unit. The Unix ones span the years 1979 to 2103.
_RANGES = {
    "years": (1800, 2200),
    "spreadsheet days": (25_000, 75_000),
    "days as YYYYMMDD": (1800_01_01, 2200_12_31),
    "Unix seconds": (3 * 10**8, 42 * 10**8),
    "Unix milliseconds": (3 * 10**11, 42 * 10**11),
    "Unix nanoseconds": (3 * 10**17, 42 * 10**17),
}
_OUTLIER = 100  # how many times too small or large an early date or a placeholder may be
_SAMPLE_SIZE = 4096
_KEYS = {
    "years": 'format: "%Y"',
    "spreadsheet days": "unit: spreadsheet",
    "days as YYYYMMDD": 'format: "%Y%m%d"',
    "Unix seconds": "unit: s",
    "Unix milliseconds": "unit: ms",
    "Unix nanoseconds": "unit: ns",
}


def magnitudes(times: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest size, or (inf, 0). -1, 0 and 1 are placeholders."""
    sizes = np.abs(times.astype(np.float64))
    sizes = sizes[sizes > 1]
    return float(sizes.min(initial=np.inf)), float(sizes.max(initial=0))


def kind_of_numbers(least: float, greatest: float) -> str | None:
    """Tell the kind of times from their `magnitudes`. None goes with any other kind."""
    if not greatest:
        return None
    for kind, (low, high) in _RANGES.items():
        if low <= least and greatest <= high:
            return kind
    if 10**14 <= greatest < 3 * 10**17:  # as microseconds, from 1973 to beyond the year 9999
        return DATES
    if 10**13 <= greatest < 10**14:  # dates around 1970, or a count of something small
        return None
    for kind, (low, high) in _RANGES.items():
        has_end_in_range = low <= least <= high or low <= greatest <= high
        is_near = low / _OUTLIER <= least and greatest <= high * _OUTLIER
        if _is_unix(kind) and has_end_in_range and is_near:
            return kind
    return SMALL_NUMBERS if greatest < 10**7 else NUMBERS


def _is_unix(kind: str) -> bool:
    return kind.startswith("Unix")


def _may_agree(kind: str, other: str) -> bool:
    if kind == other:
        return True
    if DATES in (kind, other):
        return False
    if NUMBERS in (kind, other):
        return True
    return SMALL_NUMBERS in (kind, other) and not (_is_unix(kind) or _is_unix(other))


def check_one_kind(kinds: Mapping[str, str | None], advice: str = "{units}") -> None:
    """Raise if two columns of times cannot be compared. The keys name them for the message.

    In `advice`, "{units}" stands for the spec's keys that would settle it.
    """
    known = [(place, kind) for place, kind in kinds.items() if kind]
    for (place, kind), (other_place, other_kind) in combinations(known, 2):
        if not _may_agree(kind, other_kind):
            raise InputError(
                f"The times of {place} look like {kind}, and those of {other_place} like "
                f"{other_kind}. Compared as they are, they would let a seed see its future. "
                f"{advice.format(units=_unit_advice(kind, other_kind))}"
            )


def _unit_advice(*kinds: str) -> str:
    keys = [_KEYS[kind] for kind in kinds if kind in _KEYS] or ["unit: UNIT"]
    examples = " and ".join(f"`time: {{column: NAME, {key}}}`" for key in keys)
    return (
        f"Say what the numbers count, as in {examples}. The units are s, ms, us, ns and days since "
        "1970, and spreadsheet. If all columns do count the same steps, give each `unit: steps`."
    )


def check_graph_times(graph: Graph) -> None:
    """Raise if a graph's times are of different kinds: as recorded, or else by their sizes."""
    if "times" in graph.manifest:
        check_one_kind(graph.manifest["times"])
        return
    columns = {f"nodes.{name}": store.time for name, store in graph.node_stores.items()}
    for relation, store in graph.edge_stores.items():
        columns[f"edges.{relation[1]}"] = store.time
    kinds = {}
    for place, times in columns.items():
        if times is not None:
            # Not collective: another machine's rows read as 0, which is a placeholder.
            sample = times.numpy()[:: max(len(times) // _SAMPLE_SIZE, 1)]
            kinds[place] = kind_of_numbers(*magnitudes(sample))
    if graph.manifest:
        check_one_kind(kinds, "{units} Then build again with `force=true`.")
    else:
        check_one_kind(kinds, "Convert them to one unit.")
