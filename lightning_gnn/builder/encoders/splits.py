"""Each row's split: from a column, by a rule, or by the user's class."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.encoders.base import Encoder
from lightning_gnn.builder.plugins import Splitter
from lightning_gnn.builder.storage.scratch import Spill
from lightning_gnn.builder.tables.chunks import Chunk, is_text, mask
from lightning_gnn.errors import InputError
from lightning_gnn.graph.splits import NO_SPLIT, SplitRule

_CODES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
    "": NO_SPLIT,
}
_DIGIT = 16


class SplitEncoder(Encoder):
    """A position in SPLITS, or NO_SPLIT for an empty cell."""

    dtype = np.dtype(np.uint8)

    def encode(self, chunk: Chunk) -> np.ndarray:
        codes, bad = split_codes(chunk.columns[self.columns[0]])
        fix = "Use train, val or test, or leave the cell empty."
        self.row_errors.add(chunk, self.columns[0], bad, "an unknown split", fix)
        return codes


def by_splitter(splitter: Splitter, rows: dict[str, Any], count: int) -> np.ndarray:
    given = splitter.split({k: v.to_numpy(zero_copy_only=False) for k, v in rows.items()})
    names = np.asarray(given, object)
    if names.shape == (count,):
        codes, bad = split_codes(pa.array([None if name is None else str(name) for name in names]))
        if not bad.any():
            return codes
    wrong = f"{names[bad][0]!r}" if names.shape == (count,) else f"the shape {names.shape}"
    raise InputError(
        f'{type(splitter).__name__}.split gave {wrong}. Give "train", "val", "test" or None for '
        f"each of the {count:,} rows."
    )


def last_keys(
    place: str, rule: SplitRule, parts: Iterable[np.ndarray], context: BuildContext
) -> np.ndarray:
    """Collective. The last keys of training and of validation, found a digit at a time."""
    spill = Spill(context.scratch, np.uint64)
    for part in parts:
        spill.append(part)
    keys, found = spill.read(), []
    for below in rule.last_places(place, context.hosts.bounds(len(keys))[-1]):
        prefix = 0
        for shift in range(64 - _DIGIT, -1, -_DIGIT):
            counts = np.zeros(1 << _DIGIT, np.int64)
            for rows in context.slices(len(keys)):
                heads = keys[rows] >> np.uint64(shift)
                digits = heads[heads >> np.uint64(_DIGIT) == prefix].astype(np.uint16)
                counts += np.bincount(digits, minlength=len(counts))
            ends = np.cumsum(context.hosts.sum(counts))
            digit = int(np.searchsorted(ends, below, "right"))
            below, prefix = below - int(ends[digit] - counts[digit]), prefix << _DIGIT | digit
        found.append(prefix)
    return np.array(found, np.uint64)


def split_codes(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Also marks the names that are unknown."""
    present = ~mask(array.is_null(nan_is_null=True))
    if not is_text(array.type):
        return np.full(len(array), NO_SPLIT, np.uint8), present
    names = pc.utf8_lower(pc.utf8_trim_whitespace(array))
    found = pc.index_in(names, pa.array(list(_CODES), array.type)).fill_null(-1).to_numpy()
    return np.array([*_CODES.values(), NO_SPLIT], np.uint8)[found], present & (found < 0)
