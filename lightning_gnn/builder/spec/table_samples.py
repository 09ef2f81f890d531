"""The first rows of the tables in a folder, for drafting a spec."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.readers.dispatch import (
    EncodingError,
    format_of,
    read_file,
    without_missing,
)
from lightning_gnn.builder.readers.request import Columns, ReadRequest
from lightning_gnn.builder.readers.text import ShortRowError
from lightning_gnn.builder.sources import hive
from lightning_gnn.builder.sources.files import File, matches
from lightning_gnn.builder.spec.column_samples import ColumnSample, sample_columns
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import is_text

_BYTES = 1 << 25
_MAX_FILES = 64
_DUMP_NULL = "\\N"


@dataclass
class TableSample:
    """The first rows of one table."""

    name: str
    files: list[str]  # relative to the folder
    columns: list[ColumnSample]
    reading: TableSpec  # the keys that it took to read them

    @property
    def needs_encoding(self) -> bool:
        return self.reading.encoding is not None


def sample_tables(folder: Path) -> list[TableSample]:
    """Sample each table. A subfolder is one table, as are files whose names differ in numbers."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.name.lower().startswith((".", "_", "readme.", "license.")):
            continue
        if path.is_dir() or format_of(File(str(path))):
            stem = path.name.partition(".")[0]
            name = re.sub(r"[-_ ]?(part-)?\d+(-of-\d+)?$", "", stem)
            groups[name or "part"].append(path)
    samples = [_sample_table(folder, name, paths) for name, paths in groups.items()]
    return [sample for sample in samples if sample]


def _sample_table(folder: Path, name: str, paths: list[Path]) -> TableSample | None:
    files = []
    for path in paths:
        for relative, location in matches(str(folder), path.name).items():
            if not hive.is_marker(relative, path.name) and Path(location).stat().st_size:
                files.append(File(location))
    if not files or not all(map(format_of, files)):
        return None
    is_delimited = format_of(files[0]) == "csv"
    reading, rows = _read_leniently(folder, TableSpec(place="init", files=tuple(files)))
    starts_with_numbers = any(re.fullmatch(r"-?[\d.]+", column) for column in list(rows)[:2])
    if is_delimited and starts_with_numbers:
        names = tuple(f"column{i + 1}" for i in range(_width(files[0])))
        reading, rows = _read_leniently(folder, replace(reading, columns=names))
    if not rows:
        return None
    if any(_has_dump_null(values) for values in rows.values()):
        reading = replace(reading, missing=(_DUMP_NULL,))
        rows = {key: without_missing(values, reading.missing) for key, values in rows.items()}
    columns = sample_columns(rows, is_delimited)
    return TableSample(name, [path.name for path in paths], columns, reading)


def _width(file: File) -> int:
    with file.open() as stream:
        lines = (line for line in stream if line.strip() and line[:1] not in b"#%")
        first = re.sub(rb'"[^"]*"', b"quoted", next(lines, b"").strip())
    return len(re.split(rb"\s*[,;|\s]\s*", first))


def _has_dump_null(values: Any) -> bool:
    return is_text(values.type) and bool(pc.any(pc.equal(values, _DUMP_NULL)).as_py())


def _read_leniently(folder: Path, table: TableSpec) -> tuple[TableSpec, Columns]:
    """Return the first rows, and the table with the keys that they turn out to need."""
    try:
        return table, _first_rows(folder, table)
    except ShortRowError:
        return _read_leniently(folder, replace(table, pads_short_rows=True))
    except EncodingError:
        if table.encoding:
            raise
        # Latin-1 decodes any bytes, which shows the columns. The draft does not state it.
        return _read_leniently(folder, replace(table, encoding="latin-1"))


def _first_rows(folder: Path, table: TableSpec) -> Columns:
    """Return the start of each file that is like the first, with its partition columns."""
    parts: list[Any] = []
    for file in table.files[:_MAX_FILES]:
        rows = next(read_file(ReadRequest(table, file, None, _BYTES)), None)
        if not rows:
            continue
        size = max(map(len, rows.values()))
        for name, cell in hive.partition_values(str(file.path.relative_to(folder))).items():
            rows.setdefault(name, pa.repeat(pa.scalar(cell or None, pa.large_string()), size))
        part = pa.table(rows)
        if not parts or part.schema == parts[0].schema:
            parts.append(part)
        if sum(part.nbytes for part in parts) >= _BYTES:
            break
    if not parts:
        return {}
    joined = pa.concat_tables(parts)
    return {name: joined[name].combine_chunks() for name in joined.column_names}
