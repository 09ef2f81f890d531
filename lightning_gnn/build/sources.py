"""Reading a table's files as a stream of Arrow chunks. The only place that opens them."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from lightning_gnn.build.spec import TableSpec
from lightning_gnn.errors import InputError, suggest

CHUNK_BYTES = 1 << 24
_PARQUET = (".parquet", ".pq")
_TEXT = (".csv", ".tsv", ".txt", ".tab")
_COMPRESSED = (".gz", ".bz2", ".zst")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file. Cells of text files are trimmed strings, null if empty."""

    file: Path
    file_row: int  # of the first row, from 0
    table_row: int  # the same, counted through all of the table's files
    columns: dict[str, Any]
    size: int

    @property
    def rows(self) -> slice:
        return slice(self.table_row, self.table_row + self.size)


class Faults:
    """Counts bad cells through a whole table, so that one error gives the count and an example."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, str], int] = {}
        self._example = ""

    def add(self, chunk: Chunk, column: str, bad: Any, problem: str, fix: str) -> None:
        """Note the rows of `chunk` that the boolean array `bad` marks."""
        rows = np.flatnonzero(bad)
        if not len(rows):
            return
        if not self._counts:
            cell = chunk.columns[column][int(rows[0])]
            value = repr(cell.as_py()) if cell.is_valid else "empty"
            value = value if len(value) <= 60 else value[:60] + "..."
            self._example = f"data row {chunk.file_row + rows[0] + 1} of {chunk.file} ({value})"
        key = (column, problem, fix)
        self._counts[key] = self._counts.get(key, 0) + len(rows)

    def check(self, place: str) -> None:
        """Raise for the first kind of fault that was noted."""
        for (column, problem, fix), count in self._counts.items():
            raise InputError(
                f"{place}: column {column!r} has {count:,} row(s) with {problem}, "
                f"for example {self._example}. {fix}"
            )


def read_chunks(
    table: TableSpec, columns: Sequence[str], progress: str | None = None
) -> Iterator[Chunk]:
    """The named columns of a table, in the order of its files and their rows."""
    columns, table_row = list(dict.fromkeys(columns)), 0
    with tqdm(desc=progress, unit=" rows", unit_scale=True, delay=1, disable=not progress) as bar:
        for file in table.files:
            file_row = 0
            for batch in _read_file(table, file, columns):
                arrays = {name: _plain(batch[name]) for name in columns}
                yield Chunk(file, file_row, table_row, arrays, batch.num_rows)
                file_row += batch.num_rows
                table_row += batch.num_rows
                bar.update(batch.num_rows)


def is_text(kind: Any) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: Any) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(kind) for test in tests)


def _plain(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_null(array.type) or pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    if is_text(array.type):
        array = pc.if_else(pc.equal(array, ""), None, array).cast(pa.large_string())
    return array


def _read_file(table: TableSpec, file: Path, columns: list[str]) -> Iterator[Any]:
    name = file.with_suffix("") if file.suffix.lower() in _COMPRESSED else file
    suffix = name.suffix.lower()
    if suffix not in _PARQUET + _TEXT:
        raise InputError(
            f"{table.place}: the format of {file} is unknown. "
            f"Its name must end in one of {', '.join(_TEXT + _PARQUET)}."
        )
    try:
        read = _read_parquet if suffix in _PARQUET else _read_text
        yield from (batch for batch in read(table, file, columns) if batch.num_rows)
    except UnicodeError as error:
        raise InputError(f"{table.place}: {file} is not UTF-8 ({error}). Save it so.") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"{table.place}: cannot read {file}: {str(error)[:300]}") from None


def _read_parquet(table: TableSpec, file: Path, columns: list[str]) -> Iterator[Any]:
    with pq.ParquetFile(file) as parquet:
        _check_columns(table, file, parquet.schema_arrow.names, columns)
        meta = parquet.metadata
        if not meta.num_rows:
            return
        # By values, not stored bytes: a sparse feature compresses to almost nothing.
        group = next(g for g in map(meta.row_group, range(meta.num_row_groups)) if g.num_rows)
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        size = max(CHUNK_BYTES * group.num_rows // (4 * values), 1)
        yield from parquet.iter_batches(size, columns=columns)


def _read_text(table: TableSpec, file: Path, columns: list[str]) -> Iterator[Any]:
    with io.TextIOWrapper(pa.input_stream(file), "utf-8-sig", newline="") as text:
        skip, first = next(((i, line) for i, line in enumerate(text) if line.strip()), (0, ""))
        has_more = any(line.strip() for line in text)
    if not first and table.columns:
        return
    # The delimiter that splits the first line most. One line decides, so that a ragged row further
    # down is an error with its number and not a reason to guess otherwise.
    delimiter = max("\t,;|", key=lambda d: len(next(csv.reader([first], delimiter=d))))
    header = [name.strip() for name in next(csv.reader([first], delimiter=delimiter))]
    names = list(table.columns) or header
    if table.columns and header == names:
        raise InputError(f"{table.place}: {file} has a header, {header}. Remove `columns`.")
    _check_columns(table, file, names, columns)
    if not has_more and not table.columns:
        return
    options = {
        "read_options": pa_csv.ReadOptions(
            column_names=names,
            skip_rows=skip + (not table.columns),
            block_size=CHUNK_BYTES,
            use_threads=False,  # only then do errors carry the row's number
        ),
        "parse_options": pa_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        # Text throughout: guessing types would turn the id 007 into 7, and NA into null.
        "convert_options": pa_csv.ConvertOptions(
            include_columns=columns, column_types=dict.fromkeys(columns, pa.large_string())
        ),
    }
    records = skip + (not table.columns)
    with pa_csv.open_csv(file, **options) as reader:
        for batch in reader:
            records += batch.num_rows
            yield pa.record_batch([pc.utf8_trim_whitespace(c) for c in batch.columns], columns)
    if records < _count_lines(file):
        _check_quotes(table, file, delimiter)


def _count_lines(file: Path) -> int:
    lines, last = 0, b"\n"
    with pa.input_stream(file) as stream:
        while block := stream.read(CHUNK_BYTES):
            lines, last = lines + block.count(b"\n"), block[-1:]
    return lines + (last != b"\n")


def _check_quotes(table: TableSpec, file: Path, delimiter: str) -> None:
    """Arrow lets a stray quote swallow the rows up to the next one, or to the end of the file."""
    limit, line = csv.field_size_limit(CHUNK_BYTES), 0
    try:
        with io.TextIOWrapper(pa.input_stream(file), "utf-8-sig", "replace", newline="") as text:
            for _ in (reader := csv.reader(text, delimiter=delimiter, strict=True)):
                line = reader.line_num
    except csv.Error:
        raise InputError(
            f"{table.place}: line {line + 1} of {file} opens a quote that is not closed at the "
            'end of its cell. Put such a cell in quotes, and write each quote in it as "".'
        ) from None
    finally:
        csv.field_size_limit(limit)


def _check_columns(table: TableSpec, file: Path, present: list[str], wanted: list[str]) -> None:
    for name in wanted:
        if name not in present:
            raise InputError(
                f"{table.place}: {file} has no column {name!r}. {suggest(name, present)} "
                "The first line of a text file is its header, unless the spec gives `columns`."
            )
        if present.count(name) > 1:
            raise InputError(f"{table.place}: {file} has two columns {name!r}. Rename one.")
