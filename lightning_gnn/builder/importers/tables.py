"""Writing an imported dataset's contents as tables that a spec can name."""

import errno
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lightning_gnn.builder import limits
from lightning_gnn.builder.readers.arrays import map_array
from lightning_gnn.builder.storage.output import npy_header
from lightning_gnn.errors import InputError, size_text
from lightning_gnn.graph.attributes import as_dense
from lightning_gnn.graph.schema import SPLITS, Relation
from lightning_gnn.graph.sparse import entries_of, is_sparse_matrix
from lightning_gnn.graph.splits import NO_SPLIT
from lightning_gnn.graph.stores import as_ids

Columns = dict[str, np.ndarray]
NODE = "node"
RELATION = ("node", "edge", "node")
PART_BYTES = 1 << 22
_ALWAYS_ALLOWED_NODES = 1 << 26
_NODES_PER_ROW = 1000


class ArrayWriter:
    """Writes columns as `.npy` files, a part at a time. Each method gives the name for the spec."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, name: str, *arrays: np.ndarray) -> str:
        """Write the concatenation of `arrays`."""
        dtype = np.result_type(*arrays)
        return self.stream(name, (p.astype(dtype) for array in arrays for p in parts_of(array)))

    def stream(self, name: str, parts: Iterable[np.ndarray]) -> str:
        """Write the concatenation of `parts`, of which there must be at least one."""
        with (self.folder / f"{name}.npy").open("wb") as file:
            count = 0
            for part in parts:
                if not file.tell():  # NumPy pads a header to one length for any number of rows
                    file.write(npy_header(part.dtype, part.shape))
                file.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
                count += len(part)
            file.seek(0)
            file.write(npy_header(part.dtype, (count, *part.shape[1:])))
        return f"{name}.npy"

    def tensor(self, name: str, value: Any) -> str:
        """Write a tensor. A sparse matrix is made dense a part at a time."""
        if not is_sparse_matrix(value):
            return self.save(name, to_numpy(value))
        entries = entries_of(name, value)
        num_rows, num_columns = entries.shape
        if num_columns > limits.FEATURE_WIDTH:
            raise InputError(
                f"A sparse feature has {num_columns:,} columns, over the limit of "
                f"{limits.FEATURE_WIDTH:,}. It is stored dense, so project it to fewer."
            )
        row_bytes = max(num_columns * to_numpy(entries.values[:1]).itemsize, 1)
        if num_rows * row_bytes > shutil.disk_usage(self.folder).free:
            size = size_text(num_rows * row_bytes)
            raise OSError(errno.ENOSPC, f"A sparse feature takes {size} when it is stored dense")
        parts = entries.dense_parts(max(PART_BYTES // row_bytes, 1))
        return self.stream(name, map(to_numpy, parts))

    def load(self, name: str) -> np.ndarray:
        return map_array(self.folder / name, name, check_width=False)

    def splits(self, name: str, codes: np.ndarray) -> str:
        """Write split codes as the splits' names."""
        names = np.array([*SPLITS, ""])
        return self.stream(name, (names[part] for part in parts_of(codes)))

    def label(self, name: str, values: np.ndarray, classes: bool) -> dict[str, Any]:
        """Write labels, and return the spec's `label`. `classes` says that they may be classes.

        NaN means unlabelled, and so does -1 among classes that are numbered from 0.
        """
        if values.ndim > 1 and values.shape[1] > 1:
            binary = all(np.isin(p[~np.isnan(p)], (0, 1)).all() for p in parts_of(values))
            return {
                "column": self.save(name, values),
                "kind": "multilabel" if binary else "regression",
            }
        below_minus_one = any((part < -1).any() for part in parts_of(values))
        has_zero = any((part == 0).any() for part in parts_of(values))
        if not classes or (below_minus_one and values.dtype.kind == "f"):
            return {"column": self.stream(name, parts_of(values)), "kind": "regression"}
        unlabelled = -1 if has_zero and not below_minus_one else np.nan
        parts = (np.where(part == unlabelled, np.nan, part) for part in parts_of(values))
        return {"column": self.stream(name, parts), "kind": "class"}


def parts_of(array: np.ndarray) -> Iterator[np.ndarray]:
    """Cut an array into parts of about `PART_BYTES`. An empty array gives one empty part."""
    rows = max(PART_BYTES // max(array[:1].nbytes, 8), 1)
    return (array[start : start + rows] for start in range(0, max(len(array), 1), rows))


def check_node_count(place: object, count: int, num_rows: int) -> None:
    """Refuse a declared number of nodes that is out of all proportion to the rows of data."""
    most = _ALWAYS_ALLOWED_NODES + _NODES_PER_ROW * num_rows
    if count > most:
        raise InputError(
            f"{place} declares {count:,} nodes for {num_rows:,} edges and rows of features, which "
            f"is over the limit of {most:,}. If that is the largest id and no count, give the "
            "edges as a table in a spec, which takes any ids."
        )


def split_codes(count: int, ids: Mapping[str, tuple[object, Any]]) -> np.ndarray:
    """Return each row's split code. `ids` has, by split, a name for messages and the ids."""
    codes = np.full(count, NO_SPLIT, np.uint8)
    for split, (place, given) in ids.items():
        found = as_ids(str(place), given, count)
        taken = codes[found] != NO_SPLIT
        if taken.any():
            raise InputError(
                f"{place}: {np.count_nonzero(taken):,} id(s) are in an earlier split too, for "
                f"example {found[taken][0]}. Remove each from all splits but one."
            )
        codes[found] = SPLITS.index(split)
    return codes


def ends(relation: Relation, src: str, dst: str) -> dict[str, Any]:
    """Return the `src` and `dst` entries of a relation whose ids are in these columns."""
    return {
        "src": {"type": relation[0], "column": src},
        "dst": {"type": relation[2], "column": dst},
    }


def relation_name(relation: Relation, relations: Collection[Relation]) -> str:
    """Return a name that is unique in the spec, by adding the node types if it is shared."""
    shared = sum(other[1] == relation[1] for other in relations) > 1
    return "_".join(relation) if shared else relation[1]


def to_numpy(tensor: Any) -> np.ndarray:
    if is_sparse_matrix(tensor):
        tensor = as_dense("A sparse attribute of the source", tensor)
    try:
        tensor = torch.as_tensor(tensor).detach().cpu().to_dense()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The source has {tensor!r:.60} where numbers are expected.") from None
    if tensor.is_floating_point():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy()
    return tensor.to(torch.int64).numpy()


def write_collection(
    folder: Path, nodes: dict[str, Columns], edges: dict[Relation, Columns], graphs: Columns
) -> dict[str, Any]:
    """Write a collection of small graphs as Parquet tables, and return their spec."""

    def table(name: str, columns: Columns) -> dict[str, Any]:
        path = folder / f"{name}.parquet"
        pq.write_table(pa.table({key: _arrow(values) for key, values in columns.items()}), path)
        return {"files": path, "features": ["x"] if "x" in columns else None}

    spec: dict[str, Any] = {"nodes": {}, "edges": {}}
    spec["graphs"] = table("graphs", graphs) | {"id": "id", "label": "y" if "y" in graphs else None}
    for i, (name, columns) in enumerate(nodes.items()):
        spec["nodes"][name] = table(f"nodes-{i}", columns) | {"id": "id", "graph": "graph"}
    for i, (relation, columns) in enumerate(edges.items()):
        entry = table(f"edges-{i}", columns) | ends(relation, "src", "dst")
        if "weight" in columns:
            entry["weight"] = "weight"
        spec["edges"][relation_name(relation, edges)] = entry
    return spec


def _arrow(values: np.ndarray) -> Any:
    if values.ndim == 1 or values.shape[1] == 1:
        return pa.array(values.ravel())
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
