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
from lightning_gnn.builder.readers.lines import blocks, encoding_of
from lightning_gnn.builder.readers.request import Columns, ReadRequest

_FEW_QUOTED_LINES = 1 << 24  # bytes that one cell in quotes may span


def read(request: ReadRequest) -> Iterator[Columns]:
    stream, head = blocks(request, encoding_of(request)), b""
    while head.count(b"\n") < LINES_SEARCHED and (block := next(stream, None)):
        head += block
    lines = head.split(b"\n", LINES_SEARCHED)
    if not (header := find_header(request, [line.decode() for line in lines[:-1]])):
        return
    decimals, line, held = Decimals(request, header.delimiter), header.skip, b""
    for block in itertools.chain([b"\n".join(lines[header.skip :])], stream, [b""]):
        data = _tidy(raw := held + block, header.delimiter)
        if not data.strip(b"\n"):
            line += len(data)
            continue
        # A block may end inside a quoted cell, and then waits for the next.
        if (opened := _open_quote(data, header.delimiter)) is not None:
            if block and len(data) < request.chunk_bytes + _FEW_QUOTED_LINES:
                held = raw
                continue
            raise request.error(
                f"line {line + opened + 1} of {request.file} opens a quote that is not closed at "
                'the end of its cell. Put such a cell in quotes, and write each quote in it as "".'
            )
        yield decimals.convert(_parse(request, header, data, line))
        line, held = line + data.count(b"\n"), b""
    decimals.check()


def _tidy(data: bytes, delimiter: str) -> bytes:
    """Empty the rows that have no cell. The lines keep their numbers."""
    mark, data = re.escape(delimiter.encode()), b"\n" + data
    starts = rb" \t" if delimiter == SPACES else mark
    # Arrow would take a quote after padding as part of the cell, so this drops the padding.
    quoted = rb'(?<=[\n%b]) *("[^"]*(?:""[^"]*)*")(?= *[\n%b])' % (starts, starts)
    edits = [(rb"\t[ \t]*| [ \t]+", b" "), (rb"\n ", b"\n"), (rb" (?=\n)", b"")]
    blank = (rb'\n(?:[ \t%b]|"")+(?=\n)' % mark, b"\n")
    for pattern, new in [*edits * (delimiter == SPACES), blank]:
        if b'"' not in data:
            data = re.sub(pattern, new, data)
        elif b' "' in data or re.search(pattern, data):
            keep = partial(lambda new, found: found[1] or new, new)
            data = re.sub(b"%b|%b" % (pattern, quoted), keep, data)
    return data[1:]


def _open_quote(data: bytes, delimiter: str) -> int | None:
    """The first line that leaves one open. Arrow would let it swallow rows, up to the next."""
    if b'"' not in data:
        return None
    mark = re.escape(delimiter.encode())
    cell = rb'(?:"[^"]*(?:""[^"]*)*" *|[^"\n%b][^\n%b]*|)' % (mark, mark)
    row, at = re.compile(rb"(?:%b(?:%b%b)*\n){1,64}" % (cell, mark, cell)), 0
    while found := row.match(data, at):
        at = found.end()
    return data.count(b"\n", 0, at) if at < len(data) else None


def _parse(request: ReadRequest, header: Header, data: bytes, line: int) -> Columns:
    places = {name: str(header.names.index(own)) for name, own in header.wanted.items()}
    kept = list(dict.fromkeys(places.values()))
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
        _name_ragged_row(request, header, data, line)
        raise
    return {name: _trimmed(table[place]) for name, place in places.items()}


def _trimmed(column: Any) -> Any:
    return pc.utf8_trim_whitespace(column.combine_chunks())


def _name_ragged_row(request: ReadRequest, header: Header, data: bytes, line: int) -> None:
    csv.field_size_limit(limits.RECORD_BYTES)  # in the build's own process
    for row in (rows := csv.reader(io.StringIO(data.decode()), delimiter=header.delimiter)):
        if row and len(row) != len(header.names):
            raise request.error(
                f"line {line + rows.line_num} of {request.file} has {len(row)} cell(s), where "
                f"{len(header.names)} are due: {header.delimiter.join(row)!r:.80}. Mend or remove "
                "it, and put a cell that holds the delimiter in quotes."
            ) from None
