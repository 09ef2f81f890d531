"""Sparse matrices as graphs: SciPy's, in memory or as `.npz`, and MatrixMarket files."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers.archives import unpack
from lightning_gnn.builder.importers.tables import (
    PART_BYTES,
    RELATION,
    ArrayWriter,
    check_node_count,
    ends,
)
from lightning_gnn.builder.sources.files import READ_ERRORS, File
from lightning_gnn.builder.sources.formats import unknown_source
from lightning_gnn.errors import InputError, import_extra, is_full, size_text

log = logging.getLogger(__name__)
# SciPy holds a whole matrix in memory, so a compressed one may grow less than an archive may.
_ALWAYS_UNPACKED = 1 << 24  # bytes
_MAX_RATIO = 40


def from_matrix(place: str, matrix: Any, folder: Path) -> dict[str, Any]:
    """Make an edge from i to j for each nonzero entry (i, j)."""
    _check_matrix(place, matrix)
    out = ArrayWriter(folder)
    square = matrix.shape[0] == matrix.shape[1]
    relation = RELATION if square else ("row", "edge", "column")
    entries = matrix.tocoo()
    kept = entries.data != 0
    if not kept.all():
        message = "%s stores %d zero(s), which are no edges. To keep them, give a table of edges."
        log.warning(message, place, np.count_nonzero(~kept))
    edge = ends(relation, out.save("src", entries.row[kept]), out.save("dst", entries.col[kept]))
    values = entries.data[kept]
    if (values != 1).any():
        file = out.save("value", values)
        edge["features"] = [file]
        if values.min() > 0:
            edge["weight"] = file
    if not square:
        edge["reverse"] = "rev_edge"
    nodes = {relation[0]: {"count": matrix.shape[0]}, relation[2]: {"count": matrix.shape[1]}}
    out.save("shape", np.array(matrix.shape))  # for the default root, which goes by the files
    return {"nodes": nodes, "edges": {"edge": edge}}


def from_npz(path: Path, folder: Path) -> dict[str, Any]:
    sparse = import_extra("scipy.sparse", "scipy", f"Reading {path}")
    unpack(path, folder / "unpacked")  # for its checks
    try:
        matrix = sparse.load_npz(path)
        _check_matrix(str(path), matrix)  # first, as CSR takes memory for each row
        matrix = matrix.tocsr()
        matrix.check_format()
    except InputError:
        raise
    except (ValueError, LookupError, NotImplementedError, TypeError, MemoryError) as error:
        problem = f"{path} is not from `scipy.sparse.save_npz`: {str(error).rstrip('.')}."
        raise unknown_source(problem) from None
    return from_matrix(str(path), matrix, folder)


def from_matrix_market(path: Path, folder: Path) -> dict[str, Any]:
    """Convert a MatrixMarket file. Its row or column i, from 1, is the node i - 1."""
    purpose = f"Reading the MatrixMarket file {path}"
    io = import_extra("scipy.io", "scipy", purpose)
    sparse = import_extra("scipy.sparse", "scipy", purpose)
    plain = _decompressed(path, folder)
    try:
        *_, entries, layout, _, symmetry = io.mminfo(plain)
        # SciPy allocates for the declared entries. One takes a line, or half of one if symmetric.
        if entries * (4 if layout == "coordinate" else 1) > plain.stat().st_size:
            raise ValueError(f"its header declares {entries:,} entries, more than it has room for")
        matrix = sparse.coo_array(io.mmread(plain))
    except (ValueError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"{path} is no valid MatrixMarket file: {str(error).rstrip('.'):.200}. Download or "
            "export it again."
        ) from None
    if symmetry != "general":
        kept = _first_of_equal_entries(matrix)
        coordinates = (matrix.row[kept], matrix.col[kept])
        matrix = sparse.coo_array((matrix.data[kept], coordinates), matrix.shape)
    return from_matrix(str(path), matrix, folder)


def _check_matrix(place: str, matrix: Any) -> None:
    if len(matrix.shape) != 2 or matrix.dtype.kind == "c":
        raise InputError(
            f"{place} must be a matrix of real numbers, but holds {matrix.dtype} in the shape "
            f"{matrix.shape}."
        )
    check_node_count(place, max(matrix.shape), matrix.nnz)


def _decompressed(path: Path, folder: Path) -> Path:
    file = File(str(path))
    _, compression = file.suffixes
    if not compression:
        return path
    plain = folder / "matrix.mtx"
    most = _ALWAYS_UNPACKED + _MAX_RATIO * path.stat().st_size
    try:
        with file.open() as source, plain.open("wb") as out:
            while block := source.read(PART_BYTES):
                out.write(block)
                if out.tell() > most:
                    raise InputError(
                        f"{path} unpacks to over {size_text(most)}, the limit for its size. "
                        "Unpack it yourself, and name the .mtx file."
                    )
    except READ_ERRORS as error:
        if is_full(error):
            raise
        raise InputError(f"Cannot unpack {path}: {error}. Download it again.") from None
    return plain


def _first_of_equal_entries(matrix: Any) -> np.ndarray:
    """Mark the entries that repeat no earlier one.

    A symmetric file should list one triangle. If it lists both, SciPy gives each entry twice.
    """
    order = np.lexsort([matrix.col, matrix.row])
    repeats = np.ones(max(len(order) - 1, 0), bool)
    for values in (matrix.row, matrix.col, matrix.data):
        ordered = values[order]
        repeats &= ordered[1:] == ordered[:-1]
    kept = np.ones(len(order), bool)
    kept[order[1:][repeats]] = False
    return kept
