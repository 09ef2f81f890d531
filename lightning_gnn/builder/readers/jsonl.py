"""JSON Lines. Numbers stay text, as in a CSV, so that no id is rounded."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from lightning_gnn.builder.readers.lines import blocks
from lightning_gnn.builder.readers.request import Columns, ReadRequest, folded

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_EXPANSION = 8  # how many times larger text becomes as Python objects


def read(request: ReadRequest) -> Iterator[Columns]:
    present: dict[str, None] = {}  # an ordered set of the file's keys
    number = 0
    smaller = replace(request, chunk_bytes=max(request.chunk_bytes // _EXPANSION, 64))
    for block in blocks(smaller):
        rows = {}
        for line in block.decode().split("\n")[:-1]:
            number += 1
            if line.strip():
                rows[number] = _row(request, line, number)
        keys = dict.fromkeys(key for row in rows.values() for key in row)
        present |= keys
        names = keys if request.columns is None else request.columns
        # A key that differs from a requested name only in case or padding stands in for it.
        unrequested = [key for key in keys if key not in names]
        for name in names:
            for key in unrequested:
                if folded(key) == folded(name):
                    _copy_key(rows, key, name)
                    present[name] = None
        stored = [name for name in names if name in present or name not in request.partition_cells]
        yield {name: _column(request, name, rows) for name in stored}
    # A key may be left out of any row, so only the whole file can lack one.
    if present:
        request.match(list(present))


def _copy_key(rows: dict[int, dict[str, Any]], key: str, name: str) -> None:
    for row in rows.values():
        if key in row:
            row.setdefault(name, row[key])


def _row(request: ReadRequest, line: str, number: int) -> dict[str, Any]:
    reason = ""
    try:
        row = _DECODER.decode(line)
        if isinstance(row, dict):
            return row
    except (ValueError, RecursionError) as error:
        reason = f" ({getattr(error, 'msg', error)})"
    raise request.error(
        f"line {number} of {request.file} is not a JSON object{reason}: {line!r:.60}. Give one "
        "whole object a line."
    )


def _column(request: ReadRequest, key: str, rows: dict[int, dict[str, Any]]) -> Any:
    values = [row.get(key) for row in rows.values()]
    lengths = [len(value) for value in values if isinstance(value, list)]
    request.check_list_length(key, max(lengths, default=0))
    lists = bool(lengths)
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
        if isinstance(value, bool):
            value = str(value).lower()
        if lists and not nested and value is not None:
            return [value]
        return value

    if set(map(type, values)) <= {str, type(None)}:
        return pa.array(values, kind)
    return pa.array([cell(value, number, False) for number, value in zip(rows, values)], kind)
