"""Graphs in memory: PyG's graphs and datasets, and SciPy's sparse matrices."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers import collections
from lightning_gnn.builder.importers.matrices import from_matrix
from lightning_gnn.builder.importers.pyg import (
    Attributes,
    PygGraph,
    key_for_weights,
    warn_of_unread,
)
from lightning_gnn.builder.importers.tables import (
    NODE,
    ArrayWriter,
    check_node_count,
    ends,
    relation_name,
    split_codes,
    to_numpy,
)
from lightning_gnn.errors import InputError

log = logging.getLogger(__name__)
_MASKS = {"train_mask": "train", "valid_mask": "val", "val_mask": "val", "test_mask": "test"}


def convert(source: Any, folder: Path) -> dict[str, Any]:
    """Write an object's contents as tables into `folder`, and return their spec."""
    if hasattr(source, "tocoo"):
        return from_matrix("The sparse matrix", source, folder)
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


def _from_graph(data: Any, out: ArrayWriter) -> dict[str, Any]:
    graph = PygGraph("The PyG graph", data)
    pairs = {}
    for relation, attributes in graph.edges.items():
        if "edge_index" not in attributes:
            raise InputError(f"The PyG graph needs an edge_index or an adj_t for {relation}.")
        pairs[relation] = graph.pop_edge_index(relation)
    num_edges = sum(edge_index.shape[1] for edge_index in pairs.values())

    spec: dict[str, Any] = {"nodes": {}, "edges": {}}
    for i, name in enumerate(graph.nodes):
        spec["nodes"][name] = _node_entry(out, f"node-{i}", graph, name, num_edges)
    # `Data` has one `time`, which belongs to the edges unless the nodes have one.
    edges_own_time = graph.is_hetero or "time" not in spec["nodes"][NODE]
    for i, (relation, attributes) in enumerate(graph.edges.items()):
        entry = _edge_entry(out, f"edge-{i}", attributes, edges_own_time)
        src = out.save(f"edge-{i}-src", pairs[relation][0])
        dst = out.save(f"edge-{i}-dst", pairs[relation][1])
        spec["edges"][relation_name(relation, graph.edges)] = entry | ends(relation, src, dst)
    warn_of_unread(graph.unread())
    return spec


def _node_entry(
    out: ArrayWriter, prefix: str, graph: PygGraph, name: str, num_edges: int
) -> dict[str, Any]:
    attributes = graph.nodes[name]
    count = graph.counts[name]
    if "x" not in attributes:
        check_node_count(f"The PyG graph's type {name!r}", count, num_edges)
    owns_time = "time" in attributes and (
        graph.is_hetero or (len(attributes["time"]) == count and count != num_edges)
    )
    keys = {"x": "features", "time" if owns_time else "node_time": "time"}
    entry = _save_attributes(out, prefix, attributes, keys)
    if "y" in attributes:
        y = to_numpy(attributes.pop("y"))
        entry["label"] = out.label(f"{prefix}-y", y, classes=y.dtype.kind == "i")
    ids_by_split = {}
    for key, split in _MASKS.items():
        if key in attributes and split not in ids_by_split:
            ids_by_split[split] = _ids(name, split, attributes.pop(key), count)
    if ids_by_split:
        entry["split"] = out.splits(f"{prefix}-split", split_codes(count, ids_by_split))
    entry["count"] = count
    return entry


def _edge_entry(
    out: ArrayWriter, prefix: str, attributes: Attributes, owns_time: bool
) -> dict[str, Any]:
    keys = {"edge_attr": "features"}
    if "edge_time" in attributes:
        keys["edge_time"] = "time"
    elif owns_time:
        keys["time"] = "time"
    if "edge_weight" in attributes:
        key = key_for_weights(to_numpy(attributes["edge_weight"]), "edge_attr" in attributes)
        if key:
            keys["edge_weight"] = key
    entry = _save_attributes(out, prefix, attributes, keys)
    # With an `edge_label_index`, the labels are of those pairs and not of the edges.
    if "edge_label" in attributes and "edge_label_index" not in attributes:
        y = to_numpy(attributes.pop("edge_label"))
        entry["label"] = out.label(f"{prefix}-y", y, classes=y.dtype.kind == "i")
    return entry


def _save_attributes(
    out: ArrayWriter, prefix: str, attributes: Attributes, keys: dict[str, str]
) -> dict[str, Any]:
    """Pop and save those of `keys` that are there. `keys` maps PyG's names to the spec's."""
    entry = {}
    for name, key in keys.items():
        if name in attributes:
            entry[key] = out.tensor(f"{prefix}-{name}", attributes.pop(name))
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
