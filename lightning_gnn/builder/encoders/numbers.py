"""Numeric columns: scalars, lists, and numbers written as text."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.tables.chunks import Chunk, RowErrors, is_list, is_text, mask
from lightning_gnn.errors import InputError

log = logging.getLogger(__name__)
MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
NULL_WORDS = (*MISSING, "\\n")  # with the \N of database dumps, which only `missing` empties
THOUSANDS = r"-?\d{1,3}(,\d{3})+\.\d+"
_INTEGER = r"^[+-]?\d+$"
_FILL = (
    "Correct them at their source. For values that are truly unknown, state a rule, as in "
    "`features: [{column: NAME, fill: mean}]`."
)
_RAGGED = (
    "A vector needs the same length in every row, so check for cells that were cut off. For empty "
    "cells, give the feature a `fill`. Only if "
    "the lists are sets, such as tags, make the feature `categorical` or the label `multilabel`."
)
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$|^[+-]?(nan|inf|infinity)$"


def is_missing(names: Any) -> np.ndarray:
    """Return a mask of the texts that are a usual word for a missing value."""
    return mask(pc.is_in(pc.utf8_lower(names), pa.array(MISSING, names.type)))


def as_names(array: Any) -> Any:
    """Convert values to text, in such a way that 2, 2.0 and "2" are one class."""
    return pc.replace_substring_regex(as_text(array), r"^(-?\d+)\.0+$", r"\1")


def as_text(array: Any) -> Any:
    """Convert values to text, and NaN to null."""
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, array)
    return array if is_text(array.type) else array.cast(pa.large_string())


def check_flat(chunk: Chunk, column: str, array: Any) -> None:
    if pa.types.is_nested(array.type) or "binary" in str(array.type):
        raise InputError(
            f"{chunk.file}: the column {column!r} has the type {array.type}. "
            "Use numbers, text or a flat list of them."
        )


def ordered(names: Iterable[str]) -> list[Any]:
    """Sort the names, as integers if all of them are."""
    names = sorted(names)
    return sorted(map(int, names)) if all(map(is_integer, names)) else names


def is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal() and len(name) < 100 and str(int(name)) == name


def parse(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Convert flat Arrow values to numbers, and also return a mask of those that are none.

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
            array = pc.replace_substring(array, "\u2212", "-")  # the typographic minus
            valid = pc.match_substring_regex(array, _NUMBER, ignore_case=True)
            wrong = mask(pc.invert(valid))
            array = _cast_text(pc.if_else(valid, array, None))
    elif pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    elif pa.types.is_decimal(array.type):
        array = _cast_text(array.cast(pa.large_string()))
    elif not pa.types.is_integer(array.type) and not pa.types.is_floating(array.type):
        return np.full(len(array), np.nan), np.ones(len(array), bool)
    return array.to_numpy(zero_copy_only=False), wrong


def _cast_text(array: Any) -> Any:
    floats = array.cast(pa.float64())
    if not pc.all(pc.match_substring_regex(array, _INTEGER)).as_py():
        return floats
    for kind in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            return pc.utf8_ltrim(array, "+").cast(kind)
    return floats


def _advice_for(value: Any) -> str:
    """Say what to do about a value that is no number. Only a word may become a category."""
    if not isinstance(value, str):
        return "Store numbers, or a flat list of them."
    if value.lower() in NULL_WORDS:
        return f"If that stands for an empty cell, set `missing: ['{value}']`."
    if re.fullmatch(r"\[[^\[\]]*\]|\{.*\}", value) and "..." not in value:
        return (
            "A list is read only if every cell of its column is one. If others stand for an empty "
            "cell, list them in `missing` and give the column a `fill`."
        )
    if re.fullmatch(THOUSANDS, value):
        return "Export the numbers with no mark between thousands."
    if "..." in value:
        return "It was printed with values left out. Export the column again, as lists."
    if re.search(r"\d", value):
        return (
            "Write plain numbers, with no unit and no mark between thousands. For a list in one "
            'cell, name its mark, as in `{column: NAME, separator: "|"}`.'
        )
    return (
        "If that stands for an empty cell, list it in `missing`. If the column is a feature that "
        "holds names and no numbers, make it `categorical`."
    )


def warn_of_respellings(place: str, column: str, names: Iterable[str]) -> None:
    """Warn of two names that differ only in case, Unicode form or a final full stop."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        folded = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if folded in seen:
            message = (
                "%s: %r has both %.60a and %.60a. They stay apart unless you spell them alike."
            )
            log.warning(message, place, column, seen[folded], name)
            return
        seen[folded] = name


def null_among_lists(names: Collection[str]) -> str | None:
    """Find a word such as "NULL" that keeps all the other cells from being read as lists."""
    others = [name for name in names if not re.fullmatch(r"(?s)\[.*\]|\{.*\}", name)]
    has_lists = len(others) < len(names) and any("," in name for name in names)
    if has_lists and others and all(name.lower() in NULL_WORDS for name in others):
        return others[0]
    return None


def likely_set(names: Collection[str]) -> tuple[str, str] | None:
    """Find a name such as "a|b" whose parts all occur in other names too, and its separator."""
    for separator in ";|,":
        if not any(separator in name for name in names):
            continue
        parts = {name: {part.strip() for part in name.split(separator)} for name in sorted(names)}
        uses = Counter(part for each in parts.values() for part in each)
        for name, each in parts.items():
            if len(each) > 1 and all(uses[part] > 1 for part in each):
                return name, separator
    return None


class NumberColumn:
    """Reads one column as a [rows, width] matrix, and tracks the range and kind of its values."""

    def __init__(
        self,
        name: str,
        row_errors: RowErrors,
        may_be_empty: bool = False,
        missing_words: bool = False,
    ) -> None:
        """With `missing_words`, "NA" and similar words count as missing values."""
        self.name = name
        self.width: int | None = None
        self.is_list = False
        self.is_integer = True
        self.low: float = 0
        self.high: float = 0
        self._other_width: int | None = None  # that another machine has found
        self._row_errors = row_errors
        self._may_be_empty = may_be_empty
        self._missing_words = missing_words

    def merge(self, other: "NumberColumn") -> None:
        """Take in what another machine has seen."""
        if None not in (self.width, other.width) and self.width != other.width:
            self._other_width = other.width
        self.width = self.width or other.width
        self.is_list |= other.is_list
        self.is_integer &= other.is_integer
        self.low = min(self.low, other.low)
        self.high = max(self.high, other.high)

    def check_width(self, place: str) -> None:
        """Raise if the machines have found vectors of different lengths."""
        if self._other_width:
            raise InputError(
                f"{place}: column {self.name!r} has lists of {self.width} in one file, and of "
                f"{self._other_width} in another. {_RAGGED}"
            )

    def read(self, chunk: Chunk) -> np.ndarray:
        array = chunk.columns[self.name]
        if self._missing_words and is_text(array.type):
            array = pc.if_else(is_missing(array), None, array)
        if is_list(array.type):
            values, wrong = self._read_lists(chunk, array)
        else:
            values, wrong = parse(array)
            values, wrong = values[:, None], wrong[:, None]
            self.width = 1
        wrong_rows = wrong.any(1)
        if wrong_rows.any():
            row = int(wrong_rows.argmax())
            value = array[row].as_py()
            if isinstance(value, list):
                value = value[int(wrong[row].argmax())]
            fix = _advice_for(value)
            self._row_errors.add(chunk, self.name, wrong_rows, "a value that is not a number", fix)
        present = values
        if values.dtype.kind == "f":
            finite = np.isfinite(values)
            if not finite.all():
                bad = np.isinf(values) if self._may_be_empty else ~finite
                problem = "a missing, NaN or infinite value"
                self._row_errors.add(chunk, self.name, bad.any(1), problem, _FILL)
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
            sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
            self.width = int(sizes[counts.argmax()])
        width = self.width or 1
        regular = lengths == width
        ragged = ~regular
        if self._may_be_empty:
            ragged &= lengths > 0
        problem = f"a ragged list, where other rows have {width} values"
        self._row_errors.add(chunk, self.name, ragged, problem, _RAGGED)
        if ragged.any():  # not usable as numbers, and one long list would make all rows wide
            return np.zeros((chunk.size, 1)), np.zeros((chunk.size, 1), bool)
        if regular.all():
            flat, wrong = parse(array.flatten())
            return flat.reshape(-1, width), wrong.reshape(-1, width)
        flat, wrong = parse(array.filter(regular).flatten())
        values = np.full((chunk.size, width), np.nan)
        values[regular] = flat.reshape(-1, width)
        wrong_cells = np.zeros((chunk.size, width), bool)
        wrong_cells[regular] = wrong.reshape(-1, width)
        return values, wrong_cells
