"""Numeric columns: scalars, lists, and numbers written as text."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.build.sources import Chunk, Faults, is_list, is_text
from lightning_gnn.errors import InputError

_INTEGER = r"^[+-]?\d+$"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$|^[+-]?(nan|inf|infinity)$"


def mask(array: Any) -> np.ndarray:
    """An Arrow boolean array in NumPy, with null as false."""
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def parse(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Flat Arrow values as numbers, and which of them are not numbers.

    Integers stay integers unless one is missing. What is missing or not a number becomes NaN.
    """
    wrong = np.zeros(len(array), bool)
    if is_text(array.type):
        try:
            array = _cast_text(array)
        except pa.ArrowInvalid:
            for word, digit in (("true", "1"), ("false", "0")):
                is_word = pc.equal(pc.utf8_lower(array), word)
                array = pc.if_else(is_word, pa.scalar(digit, array.type), array)
            valid = pc.match_substring_regex(array, _NUMBER, ignore_case=True)
            wrong = mask(pc.invert(valid))
            array = _cast_text(pc.if_else(valid, array, None))
    elif pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    elif pa.types.is_decimal(array.type):
        array = _cast_text(array.cast(pa.large_string()))
    elif not pa.types.is_integer(array.type) and not pa.types.is_floating(array.type):
        return np.full(len(array), np.nan), ~wrong
    return array.to_numpy(zero_copy_only=False), wrong


def _cast_text(array: Any) -> Any:
    floats = array.cast(pa.float64())
    if not pc.all(pc.match_substring_regex(array, _INTEGER)).as_py():
        return floats
    for kind in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            return pc.utf8_ltrim(array, "+").cast(kind)
    return floats


class NumberColumn:
    """One column as a [rows, width] matrix. Remembers the range and kind of what it has read."""

    def __init__(self, name: str, faults: Faults, may_be_empty: bool = False) -> None:
        self.name = name
        self.width: int | None = None
        self.is_list = False
        self.is_integer = True
        self.low: float = 0
        self.high: float = 0
        self._faults = faults
        self._may_be_empty = may_be_empty

    def read(self, chunk: Chunk) -> np.ndarray:
        array = chunk.columns[self.name]
        if is_list(array.type):
            values, wrong = self._read_lists(chunk, array)
        else:
            values, wrong = (flat[:, None] for flat in parse(array))
            if self.width not in (None, 1):
                raise InputError(
                    f"{chunk.file}: column {self.name!r} has single values, but lists of "
                    f"{self.width} in an earlier file. Give every file the same columns."
                )
            self.width = 1
        fix = f"Encode it as numbers, with a decimal point (the column's type is {array.type})."
        self._faults.add(chunk, self.name, wrong.any(1), "a value that is not a number", fix)
        present = values
        if values.dtype.kind == "f":
            finite = np.isfinite(values)
            if not finite.all():
                bad = np.isinf(values) if self._may_be_empty else ~finite
                problem = "a missing, NaN or infinite value"
                self._faults.add(chunk, self.name, bad.any(1), problem, "Fill them in.")
                present = values[finite]
            self.is_integer = False
        if present.size:
            self.low = min(self.low, present.min().item())
            self.high = max(self.high, present.max().item())
        return values

    def _read_lists(self, chunk: Chunk, array: Any) -> tuple[np.ndarray, np.ndarray]:
        self.is_list = True
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        if self.width is None and lengths.any():
            self.width = int(np.bincount(lengths[lengths > 0]).argmax())
        width = self.width or 1
        regular = lengths == width
        ragged = ~regular & (lengths > 0) if self._may_be_empty else ~regular
        problem = f"a ragged list, where other rows have {width} values"
        self._faults.add(chunk, self.name, ragged, problem, "Pad the lists to one length.")
        flat, wrong = parse((array if regular.all() else array.filter(regular)).flatten())
        if regular.all():
            return flat.reshape(-1, width), wrong.reshape(-1, width)
        values, marks = np.full((chunk.size, width), np.nan), np.zeros((chunk.size, width), bool)
        values[regular], marks[regular] = flat.reshape(-1, width), wrong.reshape(-1, width)
        return values, marks
