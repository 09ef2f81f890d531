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
    Arrays,
    ends,
    relation_name,
    split_codes,
    to_numpy,
)
from lightning_gnn.errors import InputError, import_extra
from lightning_gnn.graph.schema import SPLITS

log = logging.getLogger(__name__)


def convert(source: Any, folder: Path) -> dict[str, Any]:
    if hasattr(source, "tocoo"):
        return _from_matrix(source, Arrays(folder))
    if hasattr(source, "node_stores"):
        return _from_graph(source, Arrays(folder))
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not indexed or hasattr(source, "shape") or isinstance(source, bytes):
        raise InputError(
            "The source must be a Graph, a path, a spec, PyG's graphs or a SciPy sparse matrix, "
            f"not {type(source).__name__}. For tensors, use `Graph.from_tensors`."
        )
    if len(source) == 1 and _is_one_large_graph(source[0], isinstance(source, list | tuple)):
        return _from_graph(source[0], Arrays(folder))
    return collections.convert(source, folder)


def from_npz(path: Path, folder: Path) -> dict[str, Any]:
    sparse = import_extra("scipy.sparse", "scipy", f"Reading {path}")
    unpack(path, folder / "unpacked")  # for its checks
    try:
        (matrix := sparse.load_npz(path).tocsr()).check_format()
    except (ValueError, LookupError, NotImplementedError, TypeError, MemoryError) as error:
        raise InputError(f"{path} is not from `scipy.sparse.save_npz`: {error}") from None
    return _from_matrix(matrix, Arrays(folder))


def _is_one_large_graph(data: Any, listed: bool) -> bool:
    if not hasattr(data, "node_stores"):
        return False
    labels = [store["y"] for store in data.stores if "y" in store]
    masks = any("train_mask" in store for store in data.node_stores)
    return masks or (
        any(np.size(y) > 1 and len(y) > 1 for y in map(to_numpy, labels)) if labels else not listed
    )


def _from_matrix(matrix: Any, out: Arrays) -> dict[str, Any]:
    """The entry (i, j) is an edge from i to j."""
    if len(matrix.shape) != 2 or matrix.dtype.kind == "c":
        raise InputError(f"A sparse source must be a real matrix, not {matrix!r:.80}.")
    entries, square = matrix.tocoo(), matrix.shape[0] == matrix.shape[1]
    kept, relation = entries.data != 0, RELATION if square else ("row", "edge", "column")
    edge = ends(relation, out.save("src", entries.row[kept]), out.save("dst", entries.col[kept]))
    if ((values := entries.data[kept]) != 1).any():
        name = out.save("value", values)
        edge |= {"features": [name]} | ({"weight": name} if values.min() > 0 else {})
    nodes = {name: {"count": count} for name, count in zip(relation[::2], matrix.shape)}
    out.save("shape", np.array(matrix.shape))  # for the default root, which goes by the files
    return {"nodes": nodes, "edges": {"edge": edge | ({} if square else {"reverse": "rev_edge"})}}


def _from_graph(data: Any, out: Arrays) -> dict[str, Any]:
    typed = hasattr(data, "node_types")
    nodes = dict(data.node_items()) if typed else {NODE: data}
    edges = dict(data.edge_items()) if typed else {RELATION: data}
    spec: dict[str, Any] = {"nodes": {}, "edges": {}}
    for i, (name, store) in enumerate(nodes.items()):
        count = store.num_nodes or 0
        entry = _attributes(out, f"node-{i}", store, {"x": "features", "node_time": "time"})
        if "time" in store and (typed or len(store["time"]) == count != store.num_edges):
            entry["time"] = out.save(f"node-{i}-time", to_numpy(store["time"]))
        if "y" in store:
            y = to_numpy(store["y"])
            entry["label"] = out.label(f"node-{i}-y", y, classes=y.dtype.kind == "i")
        names = {f"{s}_mask": s for s in SPLITS} | {"valid_mask": "val"}
        masks = {s: _ids(name, s, store[key], count) for key, s in names.items() if key in store}
        if masks:
            entry["split"] = out.splits(f"node-{i}-split", split_codes(count, masks))
        spec["nodes"][name] = entry | {"count": count}
    for i, (relation, store) in enumerate(edges.items()):
        if "edge_index" not in store or (pairs := to_numpy(store["edge_index"])).shape[:-1] != (2,):
            raise InputError(
                f"The PyG graph needs an edge_index of shape [2, edges] for {relation}."
            )
        keys = {"edge_attr": "features", "edge_weight": "weight", "edge_time": "time"}
        if "time" in store and (typed or "time" not in spec["nodes"][NODE]):
            keys = {"time": "time"} | keys
        entry = _attributes(out, f"edge-{i}", store, keys)
        if "edge_label_index" in store:
            log.warning(
                "%s: edge_label_index and its labels are not read; a task splits.", relation
            )
        elif "edge_label" in store:
            y = to_numpy(store["edge_label"])
            entry["label"] = out.label(f"edge-{i}-y", y, classes=y.dtype.kind == "i")
        files = out.save(f"edge-{i}-src", pairs[0]), out.save(f"edge-{i}-dst", pairs[1])
        spec["edges"][relation_name(relation, edges)] = entry | ends(relation, *files)
    return spec


def _attributes(out: Arrays, prefix: str, store: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {
        key: out.save(f"{prefix}-{k}", to_numpy(store[k])) for k, key in keys.items() if k in store
    }


def _ids(name: str, split: str, mask: Any, count: int) -> tuple[str, np.ndarray]:
    place, marks = f"{split}_mask of {name!r}", to_numpy(mask)
    if marks.ndim == 2:
        log.warning("%s has %d splits, of which the first is taken.", place, marks.shape[1])
        marks = marks[:, 0]
    if marks.shape != (count,):
        raise InputError(f"{place} has the shape {marks.shape}, not ({count},).")
    return place, np.flatnonzero(marks)
