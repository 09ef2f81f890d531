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
class Sampled:
    """A column."""

    name: str
    values: Any

    @cached_property
    def distinct(self) -> Any:
        """As text; none if they are lists or nested."""
        flat = not pa.types.is_nested(self.values.type) and "binary" not in str(self.values.type)
        return (
            as_text(self.values).drop_null().unique() if flat else pa.array([], pa.large_string())
        )

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """With NaN where missing. None unless all are numbers."""
        flat = self.values.flatten() if is_list(self.values.type) else self.values
        values, wrong = parse(
            pc.if_else(is_missing(flat), None, flat) if is_text(flat.type) else flat
        )
        return None if wrong.any() or np.isnan(values).all() else values

    @property
    def could_be_id(self) -> bool:
        whole = self.numbers is None or self.numbers.dtype.kind in "iu"
        plain = is_text(self.values.type) or pa.types.is_integer(self.values.type)
        return plain and whole and not self.values.null_count

    @property
    def is_unique(self) -> bool:
        return self.could_be_id and len(self.distinct) == len(self.values)

    def share_in(self, other: "Sampled") -> float:
        return pc.mean(pc.is_in(self.distinct, other.distinct)).as_py() or 0.0


@dataclass
class Sample:
    name: str
    files: list[str]  # relative to the folder
    columns: list[Sampled]
    has_header: bool


def sample_tables(folder: Path) -> list[Sample]:
    """A subfolder is one table, and so are files whose names differ only in numbers."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(each for each in folder.iterdir() if not each.name.startswith((".", "_"))):
        if path.is_dir() or format_of(File(str(path))):
            groups[
                re.sub(r"[-_ ]?(part-)?\d+(-of-\d+)?$", "", path.name.partition(".")[0]) or "part"
            ].append(path)
    samples = []
    for name, paths in groups.items():
        files = [
            File(found) for path in paths for found in matches(str(folder), path.name).values()
        ]
        if not files or not all(map(format_of, files)) or not (found := _first_rows(files[0], ())):
            continue
        has_header = not any(re.fullmatch(r"-?[\d.]+", column) for column in list(found)[:2])
        if not has_header and format_of(files[0]) == "csv":
            with files[0].open() as file:
                lines = (line for line in file if line.strip() and line[:1] not in b"#%")
                width = len(re.split(rb"\s*[,;|\s]\s*", next(lines).strip()))
            found = _first_rows(files[0], tuple(f"column{i + 1}" for i in range(width)))
        columns = [Sampled(key, values) for key, values in found.items()]
        samples.append(
            Sample(
                name, [p.name for p in paths], columns, has_header or format_of(files[0]) != "csv"
            )
        )
    return samples


def _first_rows(file: File, names: tuple[str, ...]) -> dict[str, Any]:
    return next(
        read_file(ReadRequest(TableSpec(place="init", columns=names), file, None, _BYTES)), {}
    )
