"""Decimal commas."""

from typing import Any

import pyarrow.compute as pc

from lightning_gnn.builder.readers.request import Columns, ReadRequest

_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_POINT = r"^[+-]?\d*\.\d"


class Decimals:
    """Turns them into points in one file's numeric columns. The whole file must bear that out."""

    def __init__(self, request: ReadRequest, delimiter: str) -> None:
        self._ask, self._european = request, delimiter == ";"
        self._names = request.table.numeric_columns if request.table.decimal != "." else set()
        self._seen: dict[str, str] = {}  # an example of each spelling

    def convert(self, columns: Columns) -> Columns:
        for name in columns.keys() if self._ask.columns is None else self._names & columns.keys():
            cells = columns[name]
            self._note("point", name, cells, _POINT)
            if self._european and "clear point" not in self._seen:
                marked = pc.match_substring_regex(cells, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
                self._note("clear point", name, cells.filter(pc.invert(marked)), _POINT)
            if not pc.any(pc.match_substring(cells, ",")).as_py():
                continue
            found = pc.match_substring_regex(cells, _COMMA)
            self._note("comma", name, cells, _COMMA)
            clear = cells.filter(pc.invert(pc.match_substring_regex(cells, _THOUSANDS)))
            self._note("clear", name, clear, _COMMA)
            columns[name] = pc.if_else(found, pc.replace_substring(cells, ",", "."), cells)
        return columns

    def check(self) -> None:
        request, seen, stated = self._ask, self._seen, self._ask.table.decimal == ","
        if request.columns is None:
            return
        if "point" in seen and (stated or "comma" in seen):
            raise request.error(
                f"{request.file} has decimal commas, but also {seen['point']}. Write all numbers "
                "alike, with no mark between thousands."
            )
        if "comma" in seen and "clear" not in seen and not stated:
            raise request.error(
                f"{request.file} has {seen['comma']}, where the comma may be decimal or mark "
                'thousands. Set `decimal: ","`, or remove the marks between thousands.'
            )

        if "point" in seen and self._european and "clear point" not in seen:
            raise request.error(
                f"{request.file} has {seen['point']}, where the point may be decimal or mark "
                'thousands. Set `decimal: "."`, or remove the marks between thousands.'
            )

    def _note(self, spelling: str, name: str, cells: Any, pattern: str) -> None:
        if spelling in self._seen:
            return
        if len(found := cells.filter(pc.match_substring_regex(cells, pattern))):
            self._seen[spelling] = f"{found[0].as_py()!r} in column {name!r}"
