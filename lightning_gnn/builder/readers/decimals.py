"""Reading numbers that are written with a decimal comma."""

import logging
from typing import Any

import pyarrow.compute as pc

from lightning_gnn.builder.readers.request import Columns, ReadRequest

log = logging.getLogger(__name__)
DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
DECIMAL_POINT = r"^[+-]?\d*\.\d"
# In 1,234 and 1.234, the mark may be decimal or may separate thousands.
_AMBIGUOUS_COMMA = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_AMBIGUOUS_POINT = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
# 1,2 may also be a list of two whole numbers. 1,05 and -1,5 are not taken for one.
PAIR = r"^(0|[1-9]\d*),(0|[1-9]\d*)$"


class Decimals:
    """Turns decimal commas into points in one file's numeric columns.

    Once all rows are converted, `check` raises unless the whole file supports that reading.
    """

    def __init__(self, request: ReadRequest, delimiter: str) -> None:
        self._request = request
        self._european = delimiter == ";"
        self._names = request.table.numeric_columns if request.table.decimal != "." else set()
        self._seen: dict[str, str] = {}  # an example of each notation
        self._pairs: dict[str, str] = {}  # by column, a cell that may be a list
        self._surely_decimal: set[str] = set()  # the columns with a cell that cannot be one

    def convert(self, columns: Columns) -> Columns:
        for name in sorted(self._names & columns.keys()):
            cells = columns[name]
            self._note("point", name, cells, DECIMAL_POINT)
            if self._european and "clear point" not in self._seen:
                self._note("clear point", name, _without(cells, _AMBIGUOUS_POINT), DECIMAL_POINT)
            if not pc.any(pc.match_substring(cells, ",")).as_py():
                continue
            has_comma = pc.match_substring_regex(cells, DECIMAL_COMMA)
            commas = cells.filter(has_comma)
            if not len(commas):
                continue
            self._note("comma", name, commas, DECIMAL_COMMA)
            self._note("clear comma", name, _without(commas, _AMBIGUOUS_COMMA), DECIMAL_COMMA)
            self._pairs.setdefault(name, commas[0].as_py())
            if name not in self._surely_decimal and len(_without(commas, PAIR)):
                self._surely_decimal.add(name)
            columns[name] = pc.if_else(has_comma, pc.replace_substring(cells, ",", "."), cells)
        return columns

    def check(self) -> None:
        request = self._request
        seen = self._seen
        comma_is_stated = request.table.decimal == ","
        pairs = {
            name: cell
            for name, cell in self._pairs.items()
            if name not in self._surely_decimal and not comma_is_stated
        }
        self._check_label(pairs)
        if "point" in seen and (comma_is_stated or "comma" in seen):
            raise request.error(
                f"{request.file} has decimal commas, but also {seen['point']}. Write all numbers "
                "alike, with no mark between thousands. For a column of lists, give its "
                '`separator`, as in `{column: NAME, separator: ","}`.'
            )
        if "comma" in seen and "clear comma" not in seen and not comma_is_stated:
            raise request.error(
                f"{request.file} has {seen['comma']}, where the comma may be decimal or mark "
                'thousands. If it is decimal, set `decimal: ","`. If not, export the numbers '
                "with no mark between thousands."
            )
        if "point" in seen and self._european and "clear point" not in seen:
            raise request.error(
                f"{request.file} has {seen['point']}, where the point may be decimal or mark "
                'thousands. If it is decimal, set `decimal: "."`. If not, export the numbers '
                "with no mark between thousands."
            )
        if pairs and not self._european and not self._surely_decimal:
            name, cell = next(iter(pairs.items()))
            log.warning(
                '%s: %r in column %r of %s is read as one number. Confirm that with `decimal: ","`'
                ', or for a list of two write `{column: %s, separator: ","}`.',
                request.table.place,
                cell,
                name,
                request.file,
                name,
            )

    def _check_label(self, pairs: dict[str, str]) -> None:
        table = self._request.table
        if len(table.label) != 1 or table.label_kind or table.label[0] not in pairs:
            return
        name = table.label[0]
        raise self._request.error(
            f"the label {name!r} in {self._request.file} has {pairs[name]!r}, which may be a "
            'number or two classes. For a number with a decimal comma, set `decimal: ","`. For a '
            f'multilabel, write `label: {{column: {name}, separator: ","}}`.'
        )

    def _note(self, notation: str, name: str, cells: Any, pattern: str) -> None:
        if notation in self._seen:
            return
        found = cells.filter(pc.match_substring_regex(cells, pattern))
        if len(found):
            self._seen[notation] = f"{found[0].as_py()!r:.60} in column {name!r}"


def _without(cells: Any, pattern: str) -> Any:
    return cells.filter(pc.invert(pc.match_substring_regex(cells, pattern)))
