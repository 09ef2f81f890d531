"""Times. Whole numbers stay as they are; dates and timestamps become microseconds since 1970."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.encoders.base import Encoder
from lightning_gnn.builder.encoders.numbers import parse
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors, is_text, mask
from lightning_gnn.errors import InputError

_NUMBERS, _ISO = "whole numbers", "ISO 8601"
_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", "T%H:%M:%S", "T%H:%M:%S%z")
_YEAR_1000 = int(np.datetime64("1000", "us").astype(np.int64))
_FIX = (
    "Use whole numbers throughout, or one spelling of dates, such as 2024-05-31T12:00:00; or name "
    'yours, as in `time: {column: NAME, format: "%d/%m/%y"}`.'
)


class TimeEncoder(Encoder):
    """One spelling must fit the whole column. If two do and they differ, it is ambiguous."""

    dtype = np.dtype(np.int64)

    def __init__(self, column: str, stated: str | None, row_errors: RowErrors) -> None:
        super().__init__((column,), row_errors)
        if "%f" in (stated or ""):
            raise InputError(
                f"The format of {column!r} has %f. Fractions are read in ISO 8601 only."
            )
        self._stated = stated
        self._spellings = [stated] if stated else [_NUMBERS, _ISO, *_DATES]
        self._doubts: dict[tuple[str, str], str] = {}  # a cell that two spellings read differently

    def observe(self, chunk: Chunk) -> None:
        array = chunk.columns[name := self.columns[0]]
        read = {spelling: self._read(array, spelling) for spelling in self._spellings}
        if not (fitting := [spelling for spelling, (_, bad) in read.items() if not bad.any()]):
            bad = min((bad for _, bad in read.values()), key=np.count_nonzero)
            self.row_errors.add(chunk, name, bad, "a missing or unreadable time", _FIX)
            return
        self._spellings = fitting
        for i, one in enumerate(fitting):
            for other in fitting[i + 1 :]:
                for row in np.flatnonzero(read[one][0] != read[other][0])[:1]:
                    self._doubts.setdefault((one, other), f"{array[row].as_py()!r} in {chunk.file}")

    def absorb(self, other: Any) -> None:
        self._spellings = [each for each in self._spellings if each in other._spellings]
        self._doubts = other._doubts | self._doubts

    def finish(self, place: str) -> None:
        if not self._spellings:
            raise InputError(f"{place}: the files spell {self.columns[0]!r} differently. {_FIX}")
        for (one, other), example in self._doubts.items():
            if {one, other} <= set(self._spellings):
                raise InputError(
                    f"{place}: the time {example} is ambiguous: it may be {one} or {other}. Say "
                    f'which, as in `time: {{column: {self.columns[0]}, format: "{one}"}}`.'
                )

    def encode(self, chunk: Chunk) -> np.ndarray:
        return self._read(chunk.columns[self.columns[0]], self._spellings[0])[0]

    def _read(self, array: Any, spelling: str) -> tuple[np.ndarray, np.ndarray]:
        """The times, and which cells are not in this spelling."""
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            stamps = array.cast(pa.timestamp("us"), safe=False)
            if spelling == _NUMBERS:
                stamps = pa.nulls(len(array), stamps.type)
        elif spelling == _NUMBERS:
            times = parse(array)[0]
            bad = ~(np.abs(times) < 2**63) | (np.floor(times) != times)
            return np.where(bad, 0, times).astype(self.dtype), bad
        elif self._stated and pa.types.is_integer(array.type):
            stamps = _by_format(array.cast(pa.large_string()), [spelling])
        elif not is_text(array.type):
            stamps = pa.nulls(len(array), pa.timestamp("us"))
        elif spelling == _ISO:
            stamps = _iso(array)
        else:
            clocks = [""] if self._stated else _CLOCKS
            stamps = _by_format(array, [spelling + clock for clock in clocks])
        times = stamps.cast(pa.int64()).fill_null(0).to_numpy()
        short_year = (times < _YEAR_1000) & (spelling in _DATES and is_text(array.type))
        return times, mask(stamps.is_null()) | short_year


def _iso(text: Any) -> Any:
    """All null unless all are ISO 8601."""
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
        if not (stamps := pc.coalesce(stamps, more)).null_count:
            break
    return stamps
