"""Reading numbers that are written with a decimal comma."""

from typing import Any

import pyarrow.compute as pc

from lightning_gnn.builder.readers.request import Columns, ReadRequest

_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_POINT = r"^[+-]?\d*\.\d"
# In 1,234 and 1.234, the mark may be decimal or may separate thousands.
_AMBIGUOUS_COMMA = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_AMBIGUOUS_POINT = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"


class Decimals:
    """Turns decimal commas into points in one file's numeric columns.

    Once all rows are converted, `check` raises unless the whole file supports that reading.
    """

    def __init__(self, request: ReadRequest, delimiter: str) -> None:
        self._request = request
        self._european = delimiter == ";"
        self._names = request.table.numeric_columns if request.table.decimal != "." else set()
        self._seen: dict[str, str] = {}  # an example of each notation

    def convert(self, columns: Columns) -> Columns:
        names = columns.keys() if self._request.columns is None else self._names & columns.keys()
        for name in names:
            cells = columns[name]
            self._note("point", name, cells, _POINT)
            if self._european and "clear point" not in self._seen:
                self._note("clear point", name, _without(cells, _AMBIGUOUS_POINT), _POINT)
            if not pc.any(pc.match_substring(cells, ",")).as_py():
                continue
            self._note("comma", name, cells, _COMMA)
            self._note("clear comma", name, _without(cells, _AMBIGUOUS_COMMA), _COMMA)
            has_comma = pc.match_substring_regex(cells, _COMMA)
            columns[name] = pc.if_else(has_comma, pc.replace_substring(cells, ",", "."), cells)
        return columns

    def check(self) -> None:
        request = self._request
        if request.columns is None:
            return
        seen = self._seen
        comma_is_stated = request.table.decimal == ","
        if "point" in seen and (comma_is_stated or "comma" in seen):
            raise request.error(
                f"{request.file} has decimal commas, but also {seen['point']}. Write all numbers "
                "alike, with no mark between thousands."
            )
        if "comma" in seen and "clear comma" not in seen and not comma_is_stated:
            raise request.error(
                f"{request.file} has {seen['comma']}, where the comma may be decimal or mark "
                'thousands. Set `decimal: ","`, or remove the marks between thousands.'
            )
        if "point" in seen and self._european and "clear point" not in seen:
            raise request.error(
                f"{request.file} has {seen['point']}, where the point may be decimal or mark "
                'thousands. Set `decimal: "."`, or remove the marks between thousands.'
            )

    def _note(self, notation: str, name: str, cells: Any, pattern: str) -> None:
        if notation in self._seen:
            return
        found = cells.filter(pc.match_substring_regex(cells, pattern))
        if len(found):
            self._seen[notation] = f"{found[0].as_py()!r} in column {name!r}"


def _without(cells: Any, pattern: str) -> Any:
    return cells.filter(pc.invert(pc.match_substring_regex(cells, pattern)))
