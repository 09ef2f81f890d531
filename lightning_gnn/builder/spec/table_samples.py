"""The first rows of the tables in a folder, for drafting a spec."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.encoders.numbers import as_text, is_missing, parse
from lightning_gnn.builder.readers.dispatch import format_of, read_file
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.builder.sources.files import File, matches
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import is_list, is_text

_BYTES = 1 << 25


@dataclass
class ColumnSample:
    """The first values of one column."""

    name: str
    values: Any

    @cached_property
    def distinct(self) -> Any:
        """The distinct values as text. A column of lists, nested values or bytes has none."""
        if pa.types.is_nested(self.values.type) or "binary" in str(self.values.type):
            return pa.array([], pa.large_string())
        return as_text(self.values).drop_null().unique()

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The values as numbers, with NaN where one is missing, or None if they are not numbers."""
        flat = self.values.flatten() if is_list(self.values.type) else self.values
        if is_text(flat.type):
            flat = pc.if_else(is_missing(flat), None, flat)
        values, wrong = parse(flat)
        return None if wrong.any() or np.isnan(values).all() else values

    @property
    def could_be_id(self) -> bool:
        whole = self.numbers is None or self.numbers.dtype.kind in "iu"
        has_id_type = is_text(self.values.type) or pa.types.is_integer(self.values.type)
        return has_id_type and whole and not self.values.null_count

    @property
    def is_unique(self) -> bool:
        return self.could_be_id and len(self.distinct) == len(self.values)

    def share_in(self, other: "ColumnSample") -> float:
        """Return the fraction of its distinct values that `other` has too."""
        return pc.mean(pc.is_in(self.distinct, other.distinct)).as_py() or 0.0


@dataclass
class TableSample:
    """The first rows of one table."""

    name: str
    files: list[str]  # relative to the folder
    columns: list[ColumnSample]
    has_header: bool


def sample_tables(folder: Path) -> list[TableSample]:
    """Sample each table. A subfolder is one table, as are files whose names differ in numbers."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")):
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
        files += [File(location) for location in matches(str(folder), path.name).values()]
    if not files or not all(map(format_of, files)):
        return None
    rows = _first_rows(files[0], ())
    if not rows:
        return None
    starts_with_numbers = any(re.fullmatch(r"-?[\d.]+", column) for column in list(rows)[:2])
    has_header = not starts_with_numbers or format_of(files[0]) != "csv"
    if not has_header:
        with files[0].open() as file:
            lines = (line for line in file if line.strip() and line[:1] not in b"#%")
            width = len(re.split(rb"\s*[,;|\s]\s*", next(lines).strip()))
        rows = _first_rows(files[0], tuple(f"column{i + 1}" for i in range(width)))
    columns = [ColumnSample(key, values) for key, values in rows.items()]
    return TableSample(name, [path.name for path in paths], columns, has_header)


def _first_rows(file: File, names: tuple[str, ...]) -> dict[str, Any]:
    request = ReadRequest(TableSpec(place="init", columns=names), file, None, _BYTES)
    return next(read_file(request), {})
