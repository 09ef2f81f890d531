"""The files that other projects keep arrays in: headerless CSV, `.npz` and torch's pickles."""

import codecs
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_gnn.builder import limits
from lightning_gnn.builder.encoders.numbers import parse
from lightning_gnn.builder.importers.archives import unpack
from lightning_gnn.builder.importers.tables import PART_BYTES, ArrayWriter
from lightning_gnn.builder.readers.arrays import map_array
from lightning_gnn.builder.readers.dispatch import read_file
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.builder.sources.files import READ_ERRORS, File
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors
from lightning_gnn.errors import InputError, size_text

_BLANK = b' \t\r\n,"' + codecs.BOM_UTF8


def read_csv(
    path: Path, dtype: Any, out: ArrayWriter, name: str, width: int | None = None
) -> np.ndarray:
    """Read a matrix of numbers, which is kept in `out` under `name`. An empty float is NaN."""
    try:
        with File(str(path)).open() as file:
            found = file.readline(limits.RECORD_BYTES).count(b",") + 1
    except READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if found > limits.FEATURE_WIDTH:
        raise InputError(
            f"{path} has {found:,} columns, over the limit of {limits.FEATURE_WIDTH:,}."
        )
    names = tuple(f"column {i + 1}" for i in range(width or found))
    table = TableSpec(
        place=str(path.parent), columns=names, format="csv", delimiter=",", decimal="."
    )

    def parts() -> Iterator[np.ndarray]:
        yield np.empty((0, len(names)), dtype)
        row_errors = RowErrors()
        row = 0
        for columns in read_file(ReadRequest(table, File(str(path)), names, PART_BYTES)):
            chunk = Chunk(str(path), row, row, columns, len(columns[names[0]]))
            values = np.empty((chunk.size, len(names)), dtype)
            for i, column in enumerate(names):
                numbers, bad = parse(columns[column])
                if values.dtype.kind == "i" and numbers.dtype.kind != "i":
                    bad = ~(np.abs(numbers) < 2**53) | (np.floor(numbers) != numbers)
                fix = "Download the dataset again."
                row_errors.add(chunk, column, bad, "no fitting number", fix)
                row_errors.check(table.place)
                values[:, i] = numbers
            yield values
            row += chunk.size

    return out.load(out.stream(name, parts()))


def restore_blank_rows(path: Path, rows: np.ndarray, out: ArrayWriter, name: str) -> np.ndarray:
    """Put a row of NaN into `rows` for each line with only empty cells, which `read_csv` skips."""
    with File(str(path)).open() as file:
        is_filled = np.fromiter((bool(line.strip(_BLANK)) for line in file), bool)
    if np.count_nonzero(is_filled) != len(rows):
        raise InputError(f"{path} has lines that are no rows of numbers. Download it again.")

    def parts() -> Iterator[np.ndarray]:
        done = 0
        part_rows = max(PART_BYTES // (rows.itemsize * rows.shape[1]), 1)
        for start in range(0, max(len(is_filled), 1), part_rows):
            filled = is_filled[start : start + part_rows]
            part = np.full((len(filled), rows.shape[1]), np.nan, rows.dtype)
            count = int(np.count_nonzero(filled))
            part[filled] = rows[done : done + count]
            done += count
            yield part

    return out.load(out.stream(name, parts()))


def read_rows(path: Path) -> list[list[str]]:
    """Read the cells of a small CSV file."""
    try:
        with File(str(path)).open() as file:
            data = file.read(limits.DOCUMENT_BYTES + 1)
        if len(data) > limits.DOCUMENT_BYTES:
            raise InputError(
                f"{path} is over {size_text(limits.DOCUMENT_BYTES)}, too long for a list of types. "
                "Download the dataset again."
            )
        text = data.decode("utf-8-sig")
    except (*READ_ERRORS, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    lines = [line for line in text.splitlines() if line.strip()]
    return [[cell.strip() for cell in line.split(",")] for line in lines]


def read_npz(path: Path, folder: Path) -> dict[str, np.ndarray]:
    """Unpack the arrays into a new `folder`, and map them from there."""
    unpack(path, folder)
    files = sorted(folder.glob("*.npy"))
    return {file.stem: map_array(file, f"{path}: {file.name}", check_width=False) for file in files}


def read_pickle(path: Path) -> Any:
    """Load a torch pickle, which may hold only tensors, arrays and plain containers."""
    reconstruct = np.empty(0).__reduce__()[0]
    dtype_classes = {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
    allowed: list[Any] = [np.ndarray, np.dtype, *dtype_classes]
    for core in ("core", "_core"):  # as NumPy 1 and NumPy 2 name it
        allowed.append((reconstruct, f"numpy.{core}.multiarray._reconstruct"))
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the pickle's protocol
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        reason = str(error).partition("WeightsUnpickler error:")[2].strip() or repr(error)
        raise InputError(
            f"{path} is damaged, or holds more than arrays: {reason.splitlines()[0]:.120} "
            "Download it again."
        ) from None
