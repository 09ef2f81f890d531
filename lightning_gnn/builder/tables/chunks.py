"""Rows on their way through a build, and the faults that are found in them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lightning_gnn.errors import InputError


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file. Cells of text files are trimmed strings, null if empty."""

    file: str
    file_row: int  # of the first row, from 0
    table_row: int  # the same, counted through all of the table's files
    columns: dict[str, Any]
    size: int


class _RowError(NamedTuple):
    table_row: int
    kind: tuple[str, str, str]  # the column, the problem and the fix
    rows: int
    example: str


class RowErrors:
    """Counts bad cells through a whole table, so that one error gives the count and an example.

    Threads may add to it.
    """

    def __init__(self) -> None:
        self.found: list[_RowError] = []

    def add(self, chunk: Chunk, column: str, bad: Any, problem: str, fix: str) -> None:
        """Note the rows of `chunk` that the boolean array `bad` marks."""
        if not len(rows := np.flatnonzero(bad)):
            return
        cell = chunk.columns[column][int(rows[0])]
        value = repr(cell.as_py()) if cell.is_valid else "empty"
        value = value if len(value) <= 60 else value[:60] + "..."
        example = f"data row {chunk.file_row + rows[0] + 1} of {chunk.file} ({value})"
        self.found.append(_RowError(chunk.table_row, (column, problem, fix), len(rows), example))

    def check(self, place: str) -> None:
        """Raise for the first kind of fault in the table."""
        if self.found:
            first = min(self.found, key=lambda fault: fault.table_row)
            count = sum(fault.rows for fault in self.found if fault.kind == first.kind)
            column, problem, fix = first.kind
            raise InputError(
                f"{place}: column {column!r} has {count:,} row(s) with {problem}, "
                f"for example {first.example}. {fix}"
            )


def is_text(kind: Any) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: Any) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(kind) for test in tests)


def mask(array: Any) -> np.ndarray:
    """An Arrow boolean array in NumPy, with null as false."""
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def from_numpy(values: np.ndarray) -> Any:
    """A vector as scalars, and anything wider as lists."""
    flat = pa.array(np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1))
    width = int(np.prod(values.shape[1:]))
    return flat if width == 1 else pa.FixedSizeListArray.from_arrays(flat, width)
