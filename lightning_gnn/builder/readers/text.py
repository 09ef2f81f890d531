"""Delimited text. Every cell stays text: guessing types would turn 007 into 7, and NA into null."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from lightning_gnn.builder import limits
from lightning_gnn.builder.readers.decimals import Decimals
from lightning_gnn.builder.readers.header import LINES_SEARCHED, SPACES, Header, find_header
from lightning_gnn.builder.readers.lines import blocks
from lightning_gnn.builder.readers.request import Columns, ReadRequest
from lightning_gnn.errors import InputError

_MAX_QUOTED_BYTES = 1 << 24  # that one cell in quotes may span
_HEAD_BYTES = 1 << 22  # in which the header is looked for


class ShortRowError(InputError):
    """A row ends early, and the spec does not allow that."""


def read(request: ReadRequest) -> Iterator[Columns]:
    csv.field_size_limit(limits.RECORD_BYTES)  # its default is less than one long vector
    stream = blocks(request)
    head = b""
    for block in stream:
        head += block
        if head.count(b"\n") >= LINES_SEARCHED or len(head) >= _HEAD_BYTES:
            break
    if b"\0" in head[:4]:
        raise request.error(
            f"{request.file} begins with zero bytes. If it is UTF-16 without a byte-order mark, "
            "set `encoding: utf-16-le` or `utf-16-be`. Otherwise export it again as UTF-8."
        )
    lines = head.split(b"\n", LINES_SEARCHED)
    header = find_header(request, [line.decode() for line in lines[:-1]])
    if not header:
        return
    decimals = Decimals(request, header.delimiter)
    line = header.skip
    held = b""
    first_rows = b"\n".join(lines[header.skip :])
    for block in itertools.chain([first_rows], stream, [b""]):  # the empty block marks the end
        raw = held + block
        if b"\\.\n" in raw:  # the line that ends a Postgres dump
            raw = re.sub(rb"(?m)^\\\.$", b"", raw)
        data = _tidy(raw, header.delimiter)
        if not data.strip(b"\n"):
            line += len(data)
            continue
        # A block may end inside a quoted cell, and then waits for the next.
        opened = _open_quote(data, header.delimiter)
        if opened is not None:
            if block and len(data) < request.chunk_bytes + _MAX_QUOTED_BYTES:
                held = raw
                continue
            raise request.error(
                f"line {line + opened + 1} of {request.file} opens a quote that is not closed at "
                'the end of its cell. Put such a cell in quotes, and write each quote in it as "".'
            )
        yield decimals.convert(_parse(request, header, data, line))
        line += data.count(b"\n")
        held = b""
    decimals.check()


def _tidy(data: bytes, delimiter: str) -> bytes:
    """Normalise the spaces, and empty the rows that have no cell. Lines keep their numbers."""
    data = b"\n" + data
    escaped = re.escape(delimiter.encode())
    separators = rb" \t" if delimiter == SPACES else escaped
    # Arrow would take a quote after padding as part of the cell, so this drops the padding.
    quoted = rb'(?<=[\n%b]) *("[^"]*(?:""[^"]*)*")(?= *[\n%b])' % (separators, separators)
    edits = []
    if delimiter == SPACES:
        edits.append((rb"\t[ \t]*| [ \t]+", b" "))  # runs of spaces and tabs
        edits.append((rb"\n ", b"\n"))  # a space that begins a line
        edits.append((rb" (?=\n)", b""))  # a space that ends one
    edits.append((rb'\n(?:[ \t%b]|"")+(?=\n)' % escaped, b"\n"))  # a row with no cell
    for pattern, replacement in edits:
        if b'"' not in data:
            data = re.sub(pattern, replacement, data)
        elif b' "' in data or re.search(pattern, data):
            replace = partial(_replace_unless_quoted, replacement)
            data = re.sub(b"%b|%b" % (pattern, quoted), replace, data)
    return data[1:]


def _replace_unless_quoted(replacement: bytes, match: re.Match[bytes]) -> bytes:
    return match[1] or replacement


def _open_quote(data: bytes, delimiter: str) -> int | None:
    """Return the first line that leaves a quote open, which Arrow would let swallow later rows."""
    if b'"' not in data:
        return None
    escaped = re.escape(delimiter.encode())
    cell = rb'(?:"[^"]*(?:""[^"]*)*" *|[^"\n%b][^\n%b]*|)' % (escaped, escaped)
    rows = re.compile(rb"(?:%b(?:%b%b)*\n){1,64}" % (cell, escaped, cell))
    at = 0
    while found := rows.match(data, at):
        at = found.end()
    return data.count(b"\n", 0, at) if at < len(data) else None


def _parse(request: ReadRequest, header: Header, data: bytes, line: int) -> Columns:
    positions = {name: str(header.names.index(own)) for name, own in header.wanted.items()}
    kept = list(dict.fromkeys(positions.values()))
    try:
        table = pa_csv.read_csv(
            pa.BufferReader(data),
            pa_csv.ReadOptions(
                column_names=[str(i) for i in range(len(header.names))],
                block_size=len(data) + 1,
                use_threads=False,
            ),
            pa_csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
            pa_csv.ConvertOptions(
                include_columns=kept, column_types=dict.fromkeys(kept, pa.large_string())
            ),
        )
    except pa.ArrowInvalid:
        table = _parse_ragged(request, header, data, line, kept)
    return {name: _trimmed(table[position]) for name, position in positions.items()}


def _trimmed(column: Any) -> Any:
    return pc.utf8_trim_whitespace(column.combine_chunks())


def _parse_ragged(
    request: ReadRequest, header: Header, data: bytes, line: int, kept: list[str]
) -> Any:
    """Parse rows that Arrow refuses: pad the short ones if the spec says so, or name the first."""
    width = len(header.names)
    columns: dict[int, list[str]] = {int(position): [] for position in kept}
    rows = csv.reader((each.decode() for each in io.BytesIO(data)), delimiter=header.delimiter)
    for row in rows:
        if not row:
            continue
        if len(row) > width or (len(row) < width and not request.table.pads_short_rows):
            raise _ragged_row_error(request, header, row, line + rows.line_num)
        for position, cells in columns.items():
            cells.append(row[position] if position < len(row) else "")
    return pa.table({str(i): pa.array(cells, pa.large_string()) for i, cells in columns.items()})


def _ragged_row_error(
    request: ReadRequest, header: Header, row: list[str], line: int
) -> InputError:
    problem = (
        f"line {line} of {request.file} has {len(row)} cell(s), where {len(header.names)} are "
        f"expected: {header.delimiter.join(row)!r:.80}."
    )
    if len(row) > len(header.names):
        return request.error(f"{problem} Put a cell that holds the delimiter in quotes.")
    return ShortRowError(
        f"{request.table.place}: {problem} If the file was cut off, copy it again. If its rows "
        "leave out the empty cells at their end, set `short_rows: pad`."
    )
