"""Graphs in memory: PyG's graphs and datasets, and SciPy's sparse matrices."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers import collections
from lightning_gnn.builder.importers.archives import unpack
from lightning_gnn.builder.importers.tables import (
    NODE,
    RELATION,
    ArrayWriter,
    ends,
    relation_name,
    split_codes,
    to_numpy,
)
from lightning_gnn.errors import InputError, import_extra
from lightning_gnn.graph.schema import Relation

log = logging.getLogger(__name__)
_MASKS = {"train_mask": "train", "val_mask": "val", "test_mask": "test", "valid_mask": "val"}


def convert(source: Any, folder: Path) -> dict[str, Any]:
    """Write an object's contents as tables into `folder`, and return their spec."""
    if hasattr(source, "tocoo"):
        return _from_matrix(source, ArrayWriter(folder))
    if hasattr(source, "node_stores"):
        return _from_graph(source, ArrayWriter(folder))
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not indexed or hasattr(source, "shape") or isinstance(source, bytes):
        raise InputError(
            "The source must be a Graph, a path, a spec, PyG's graphs or a SciPy sparse matrix, "
            f"not {type(source).__name__}. For tensors, use `Graph.from_tensors`."
        )
    if len(source) == 1 and _is_one_large_graph(source[0], isinstance(source, list | tuple)):
        return _from_graph(source[0], ArrayWriter(folder))
    return collections.convert(source, folder)


def from_npz(path: Path, folder: Path) -> dict[str, Any]:
    sparse = import_extra("scipy.sparse", "scipy", f"Reading {path}")
    unpack(path, folder / "unpacked")  # for its checks
    try:
        matrix = sparse.load_npz(path).tocsr()
        matrix.check_format()
    except (ValueError, LookupError, NotImplementedError, TypeError, MemoryError) as error:
        raise InputError(f"{path} is not from `scipy.sparse.save_npz`: {error}") from None
    return _from_matrix(matrix, ArrayWriter(folder))


def _is_one_large_graph(data: Any, in_list: bool) -> bool:
    """Tell whether a sequence's only item is a graph to sample, and not a collection of one."""
    if not hasattr(data, "node_stores"):
        return False
    if any("train_mask" in store for store in data.node_stores):
        return True
    labels = [store["y"] for store in data.stores if "y" in store]
    if not labels:
        return not in_list
    return any(np.size(y) > 1 and len(y) > 1 for y in map(to_numpy, labels))


def _from_matrix(matrix: Any, out: ArrayWriter) -> dict[str, Any]:
    """Make an edge from i to j for each nonzero entry (i, j)."""
    if len(matrix.shape) != 2 or matrix.dtype.kind == "c":
        raise InputError(f"A sparse source must be a real matrix, not {matrix!r:.80}.")
    square = matrix.shape[0] == matrix.shape[1]
    relation = RELATION if square else ("row", "edge", "column")
    entries = matrix.tocoo()
    kept = entries.data != 0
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


def _from_graph(data: Any, out: ArrayWriter) -> dict[str, Any]:
    is_hetero = hasattr(data, "node_types")
    nodes = dict(data.node_items()) if is_hetero else {NODE: data}
    edges = dict(data.edge_items()) if is_hetero else {RELATION: data}
    spec: dict[str, Any] = {"nodes": {}, "edges": {}}
    for i, (name, store) in enumerate(nodes.items()):
        spec["nodes"][name] = _node_entry(out, f"node-{i}", name, store, is_hetero)
    # `Data` has one `time`, which belongs to the edges unless the nodes have one.
    edges_own_time = is_hetero or "time" not in spec["nodes"][NODE]
    for i, (relation, store) in enumerate(edges.items()):
        entry = _edge_entry(out, f"edge-{i}", relation, store, edges_own_time)
        spec["edges"][relation_name(relation, edges)] = entry
    return spec


def _node_entry(
    out: ArrayWriter, prefix: str, name: str, store: Any, is_hetero: bool
) -> dict[str, Any]:
    count = store.num_nodes or 0
    entry = _attributes(out, prefix, store, {"x": "features", "node_time": "time"})
    if "time" in store and (
        is_hetero or (len(store["time"]) == count and count != store.num_edges)
    ):
        entry["time"] = out.save(f"{prefix}-time", to_numpy(store["time"]))
    if "y" in store:
        y = to_numpy(store["y"])
        entry["label"] = out.label(f"{prefix}-y", y, classes=y.dtype.kind == "i")
    ids_by_split = {}
    for key, split in _MASKS.items():
        if key in store:
            ids_by_split[split] = _ids(name, split, store[key], count)
    if ids_by_split:
        entry["split"] = out.splits(f"{prefix}-split", split_codes(count, ids_by_split))
    entry["count"] = count
    return entry


def _edge_entry(
    out: ArrayWriter, prefix: str, relation: Relation, store: Any, owns_time: bool
) -> dict[str, Any]:
    pairs = to_numpy(store["edge_index"]) if "edge_index" in store else None
    if pairs is None or pairs.shape[:-1] != (2,):
        raise InputError(f"The PyG graph needs an edge_index of shape [2, edges] for {relation}.")
    keys = {"edge_attr": "features", "edge_weight": "weight", "edge_time": "time"}
    if owns_time:
        keys = {"time": "time"} | keys  # first, so that `edge_time` overrides it
    entry = _attributes(out, prefix, store, keys)
    if "edge_label_index" in store:
        log.warning("%s: edge_label_index and its labels are not read; a task splits.", relation)
    elif "edge_label" in store:
        y = to_numpy(store["edge_label"])
        entry["label"] = out.label(f"{prefix}-y", y, classes=y.dtype.kind == "i")
    src = out.save(f"{prefix}-src", pairs[0])
    dst = out.save(f"{prefix}-dst", pairs[1])
    return entry | ends(relation, src, dst)


def _attributes(out: ArrayWriter, prefix: str, store: Any, keys: dict[str, str]) -> dict[str, Any]:
    """Save those of `keys` that the store has. `keys` maps PyG's names to the spec's."""
    entry = {}
    for attribute, key in keys.items():
        if attribute in store:
            entry[key] = out.save(f"{prefix}-{attribute}", to_numpy(store[attribute]))
    return entry


def _ids(name: str, split: str, mask: Any, count: int) -> tuple[str, np.ndarray]:
    """Return what messages call a split's mask, and the ids that it selects."""
    place = f"{split}_mask of {name!r}"
    marks = to_numpy(mask)
    if marks.ndim == 2:
        log.warning("%s has %d splits, of which the first is taken.", place, marks.shape[1])
        marks = marks[:, 0]
    if marks.shape != (count,):
        raise InputError(f"{place} has the shape {marks.shape}, not ({count},).")
    return place, np.flatnonzero(marks)
