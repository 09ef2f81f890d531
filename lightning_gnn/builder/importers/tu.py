"""Collections of small graphs in the TU format."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers.tables import NODE, RELATION, write_collection
from lightning_gnn.errors import InputError

_MAX_CATEGORIES = 10_000


def convert(prefix: Path, folder: Path) -> dict[str, Any]:
    """Convert `PREFIX_A.txt` and the files beside it. Nodes and graphs keep their ids, from 1."""
    graph_of = _read(prefix, "graph_indicator", np.int64, width=1)
    pairs = _read(prefix, "A", np.int64, width=2)
    for name, values in (("graph_indicator", graph_of), ("A", pairs)):
        bad = values[(values < 1) | (values > len(graph_of))]
        if len(bad):
            raise InputError(
                f"{prefix}_{name}.txt has the id {bad[0]}. Ids run from 1 to at most the number "
                f"of nodes, {len(graph_of):,}."
            )
    nodes = {"id": np.arange(len(graph_of)) + 1, "graph": graph_of[:, 0]}
    edges = {"src": pairs[:, 0], "dst": pairs[:, 1]}
    graphs = {"id": np.arange(graph_of.max(initial=0)) + 1}
    for kind, table, rows in (("node", nodes, len(graph_of)), ("edge", edges, len(pairs))):
        parts = []
        if _has(prefix, f"{kind}_attributes"):
            parts.append(_read(prefix, f"{kind}_attributes", np.float32, rows))
        if _has(prefix, f"{kind}_labels"):
            labels = _read(prefix, f"{kind}_labels", np.int64, rows)
            parts += [_one_hot(f"{prefix}_{kind}_labels.txt", column) for column in labels.T]
        if parts:
            table["x"] = np.concatenate(parts, axis=1, dtype=np.float32)
    for name, dtype in (("graph_attributes", np.float32), ("graph_labels", np.int64)):
        if _has(prefix, name):
            graphs["y"] = _read(prefix, name, dtype, len(graphs["id"]))
    return write_collection(folder, {NODE: nodes}, {RELATION: edges}, graphs)


def _has(prefix: Path, name: str) -> bool:
    return Path(f"{prefix}_{name}.txt").is_file()


def _read(
    prefix: Path, name: str, dtype: Any, rows: int | None = None, width: int | None = None
) -> np.ndarray:
    path = f"{prefix}_{name}.txt"
    try:
        with open(path, encoding="utf-8-sig") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the file is empty
            values = np.loadtxt(
                filter(str.strip, file), dtype, comments=None, delimiter=",", ndmin=2
            )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 numbers between commas: {error}") from None
    wrong_rows = rows is not None and len(values) != rows
    wrong_width = width is not None and len(values) > 0 and values.shape[1] != width
    if wrong_rows or wrong_width:
        expected = f"{rows:,} rows" if rows is not None else f"{width} column(s)"
        raise InputError(f"{path} has the shape {values.shape}, where {expected} are expected.")
    return values.reshape(len(values), width or values.shape[1])


def _one_hot(path: str, labels: np.ndarray) -> np.ndarray:
    values = np.unique(labels)
    if len(values) > _MAX_CATEGORIES:
        raise InputError(
            f"{path} has over {_MAX_CATEGORIES:,} distinct labels, too many to encode one-hot. "
            "If they are measurements, move them to the attributes file; if they are ids, move "
            "this file out of the folder."
        )
    return labels[:, None] == values
