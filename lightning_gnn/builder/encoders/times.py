"""Times. Whole numbers stay as they are; dates and timestamps become microseconds since 1970."""

from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.encoders.base import Encoder
from lightning_gnn.builder.encoders.numbers import parse
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors, is_text, mask
from lightning_gnn.errors import InputError

_NUMBERS = "whole numbers"
_ISO = "ISO 8601"
_DATES = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%b %d %Y",
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", "T%H:%M:%S", "T%H:%M:%S%z")
_YEAR_1000 = int(np.datetime64("1000", "us").astype(np.int64))
_FIX = (
    "Use whole numbers throughout, or one spelling of dates, such as 2024-05-31T12:00:00; or name "
    'yours, as in `time: {column: NAME, format: "%d/%m/%y"}`.'
)


class TimeEncoder(Encoder):
    """Encodes a time column, in the one format that fits all of its cells.

    If two formats fit and give different times, the column is refused as ambiguous.
    """

    dtype = np.dtype(np.int64)

    def __init__(self, column: str, stated: str | None, row_errors: RowErrors) -> None:
        super().__init__((column,), row_errors)
        if stated and "%f" in stated:
            raise InputError(
                f"The format of {column!r} has %f. Fractions are read in ISO 8601 only."
            )
        self._stated = stated
        self._formats = [stated] if stated else [_NUMBERS, _ISO, *_DATES]
        self._conflicts: dict[tuple[str, str], str] = {}  # a cell that two formats read differently

    def observe(self, chunk: Chunk) -> None:
        name = self.columns[0]
        array = chunk.columns[name]
        times = {}
        unreadable = {}
        for time_format in self._formats:
            times[time_format], unreadable[time_format] = self._read(array, time_format)
        fitting = [time_format for time_format, bad in unreadable.items() if not bad.any()]
        if not fitting:
            fewest_bad = min(unreadable.values(), key=np.count_nonzero)
            self.row_errors.add(chunk, name, fewest_bad, "a missing or unreadable time", _FIX)
            return
        self._formats = fitting
        for one, other in combinations(fitting, 2):
            differing = np.flatnonzero(times[one] != times[other])
            if len(differing):
                example = f"{array[differing[0]].as_py()!r} in {chunk.file}"
                self._conflicts.setdefault((one, other), example)

    def merge(self, other: Any) -> None:
        self._formats = [each for each in self._formats if each in other._formats]
        self._conflicts = other._conflicts | self._conflicts

    def finish(self, place: str) -> None:
        if not self._formats:
            raise InputError(f"{place}: the files spell {self.columns[0]!r} differently. {_FIX}")
        for (one, other), example in self._conflicts.items():
            if {one, other} <= set(self._formats):
                raise InputError(
                    f"{place}: the time {example} is ambiguous: it may be {one} or {other}. Say "
                    f'which, as in `time: {{column: {self.columns[0]}, format: "{one}"}}`.'
                )

    def encode(self, chunk: Chunk) -> np.ndarray:
        times, _ = self._read(chunk.columns[self.columns[0]], self._formats[0])
        return times

    def _read(self, array: Any, time_format: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the times, and a mask of the cells that are not in this format."""
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            stamps = array.cast(pa.timestamp("us"), safe=False)
            if time_format == _NUMBERS:
                stamps = pa.nulls(len(array), stamps.type)
        elif time_format == _NUMBERS:
            times, _ = parse(array)
            bad = ~(np.abs(times) < 2**63) | (np.floor(times) != times)
            return np.where(bad, 0, times).astype(self.dtype), bad
        elif self._stated and pa.types.is_integer(array.type):
            stamps = _by_format(array.cast(pa.large_string()), [time_format])
        elif not is_text(array.type):
            stamps = pa.nulls(len(array), pa.timestamp("us"))
        elif time_format == _ISO:
            stamps = _iso(array)
        else:
            clocks = [""] if self._stated else _CLOCKS
            stamps = _by_format(array, [time_format + clock for clock in clocks])
        times = stamps.cast(pa.int64()).fill_null(0).to_numpy()
        bad = mask(stamps.is_null())
        if time_format in _DATES and is_text(array.type):
            bad = bad | (times < _YEAR_1000)  # %Y also accepts a year of two digits
        return times, bad


def _iso(text: Any) -> Any:
    """Parse ISO 8601 times. If any cell is not one, the whole result is null."""
    text = pc.replace_substring_regex(text, r"(\.\d{6})\d+", r"\1")
    text = pc.replace_substring_regex(text, r" ?UTC$", "Z")
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            text[:1].cast(kind)
            return text.cast(kind)
    return pa.nulls(len(text), pa.timestamp("us"))


def _by_format(text: Any, formats: list[str]) -> Any:
    stamps = pa.nulls(len(text), pa.timestamp("us"))
    for each in formats:
        more = pc.strptime(text, each, "us", error_is_null=True).cast(stamps.type)
        if "%z" not in each and more.null_count < len(more):
            # The C library takes 31 February for a day of March.
            earlier = pc.replace_substring_regex(text, r"(^|\D)(?:29|30|31)($|\D)", r"\128\2")
            day = pc.day(pc.strptime(earlier, each, "us", error_is_null=True))
            late = pc.equal(day, 28).fill_null(False)
            more = pc.if_else(pc.and_(late, pc.less(pc.day(more), 4)), None, more)
        stamps = pc.coalesce(stamps, more)
        if not stamps.null_count:
            break
    return stamps
