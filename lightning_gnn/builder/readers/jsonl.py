"""JSON Lines. Numbers stay text, as in a CSV, so that no id is rounded."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from lightning_gnn.builder.readers.lines import blocks, encoding_of
from lightning_gnn.builder.readers.request import Columns, ReadRequest, folded

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_SWELLING = 8  # of text into Python objects


def read(request: ReadRequest) -> Iterator[Columns]:
    present: dict[str, None] = {}
    number, small = (
        0,
        ReadRequest(request.table, request.file, None, max(request.chunk_bytes // _SWELLING, 64)),
    )
    for block in blocks(small, encoding_of(request)):
        rows = {}
        for line in block.decode().split("\n")[:-1]:
            number += 1
            if line.strip():
                rows[number] = _row(request, line, number)
        keys = dict.fromkeys(key for row in rows.values() for key in row)
        present |= keys
        # A key may be left out of any row, so only the whole file can lack one.
        names = keys if request.columns is None else request.columns
        for name in request.columns or ():
            for twin in (key for key in keys if key not in names and folded(key) == folded(name)):
                for row in (row for row in rows.values() if twin in row):
                    row.setdefault(name, row[twin])
                present[name] = None
        yield {name: _column(request, name, rows) for name in names}
    if present:
        request.match(list(present))


def _row(request: ReadRequest, line: str, number: int) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        row = error
    if not isinstance(row, dict):
        reason = f" ({getattr(row, 'msg', row)})" if isinstance(row, Exception) else ""
        raise request.error(
            f"line {number} of {request.file} is not a JSON object{reason}: {line!r:.60}. Give one "
            "whole object a line."
        )
    return row


def _column(request: ReadRequest, key: str, rows: dict[int, dict[str, Any]]) -> Any:
    values = [row.get(key) for row in rows.values()]
    lists = any(isinstance(value, list) for value in values)
    kind = pa.large_list(pa.large_string()) if lists else pa.large_string()

    def cell(value: Any, number: int, nested: bool) -> Any:
        if isinstance(value, list) and not nested:
            return [cell(each, number, True) for each in value]
        if isinstance(value, list | dict):
            if request.columns is None:
                return None
            raise request.error(
                f"line {number} of {request.file} nests values in {key!r}. Give a number, a text "
                "or a flat list."
            )
        value = str(value).lower() if isinstance(value, bool) else value
        return [value] if lists and not nested and value is not None else value

    if set(map(type, values)) <= {str, type(None)}:
        return pa.array(values, kind)
    return pa.array([cell(value, number, False) for number, value in zip(rows, values)], kind)
