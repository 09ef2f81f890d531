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
    "train": 0,
    "training": 0,
    "val": 1,
    "valid": 1,
    "validation": 1,
    "dev": 1,
    "test": 2,
    "testing": 2,
    "": NO_SPLIT,
}
_DIGIT_BITS = 16


class SplitEncoder(Encoder):
    """Encodes a column of split names as positions in `SPLITS`, and empty cells as `NO_SPLIT`."""

    dtype = np.dtype(np.uint8)

    def encode(self, chunk: Chunk) -> np.ndarray:
        codes, bad = split_codes(chunk.columns[self.columns[0]])
        fix = (
            "Name the splits train, val and test. A row that is in none has an empty cell, or a "
            "word that `missing` lists."
        )
        self.row_errors.add(chunk, self.columns[0], bad, "an unknown split", fix)
        return codes


def by_splitter(splitter: Splitter, rows: dict[str, Any], count: int) -> np.ndarray:
    """Call the user's splitter on `count` rows, and return its answer as split codes."""
    given = splitter.split({k: v.to_numpy(zero_copy_only=False) for k, v in rows.items()})
    names = np.asarray(given, object)
    if names.shape == (count,):
        codes, bad = split_codes(pa.array([None if name is None else str(name) for name in names]))
        if not bad.any():
            return codes
        wrong = repr(names[bad][0])
    else:
        wrong = f"the shape {names.shape}"
    raise InputError(
        f'{type(splitter).__name__}.split gave {wrong}. Give "train", "val", "test" or None for '
        f"each of the {count:,} rows."
    )


def last_keys(
    place: str, rule: SplitRule, parts: Iterable[np.ndarray], context: BuildContext
) -> np.ndarray:
    """Return the last key of the training split and that of validation. This is collective."""
    spill = Spill(context.scratch, np.uint64)
    for part in parts:
        spill.append(part)
    keys = spill.read()
    total = context.hosts.bounds(len(keys))[-1]
    found = [_radix_select(keys, position, context) for position in rule.last_places(place, total)]
    return np.array(found, np.uint64)


def _radix_select(keys: np.ndarray, position: int, context: BuildContext) -> int:
    """Find the key at `position` among all machines' sorted keys, one digit at a time."""
    prefix = 0
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = np.zeros(1 << _DIGIT_BITS, np.int64)
        for rows in context.slices(len(keys)):
            heads = keys[rows] >> np.uint64(shift)
            has_prefix = (heads >> np.uint64(_DIGIT_BITS)) == prefix
            counts += np.bincount(heads[has_prefix].astype(np.uint16), minlength=len(counts))
        ends = np.cumsum(context.hosts.sum(counts))
        digit = int(np.searchsorted(ends, position, "right"))
        position -= int(ends[digit] - counts[digit])
        prefix = (prefix << _DIGIT_BITS) | digit
    return prefix


def split_codes(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Convert split names to codes, and also return a mask of the names that are unknown."""
    present = ~mask(array.is_null(nan_is_null=True))
    if not is_text(array.type):
        return np.full(len(array), NO_SPLIT, np.uint8), present
    names = pc.utf8_lower(pc.utf8_trim_whitespace(array))
    found = pc.index_in(names, pa.array(list(_CODES), array.type)).fill_null(-1).to_numpy()
    codes = np.array([*_CODES.values(), NO_SPLIT], np.uint8)  # -1 selects the last
    return codes[found], present & (found < 0)
