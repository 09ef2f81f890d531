"""Sequences of small PyG graphs."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers.tables import (
    NODE,
    RELATION,
    Columns,
    to_numpy,
    write_collection,
)
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Relation


def convert(sequence: Any, folder: Path) -> dict[str, Any]:
    """Write the graphs' `x`, `edge_index`, `edge_attr` and `y` as tables, and return their spec.

    A graph's id is its position in the sequence.
    """
    node_parts: dict[str, list[Columns]] = defaultdict(list)
    edge_parts: dict[Relation, list[Columns]] = defaultdict(list)
    graph_parts: list[Columns] = []
    sizes: dict[str, int] = defaultdict(int)  # the nodes so far, by type
    for number in range(len(sequence)):
        data = sequence[number]
        if not hasattr(data, "node_stores"):
            raise InputError(
                f"Item {number} of the source is {type(data).__name__}. A sequence must hold PyG "
                "`Data` or `HeteroData`; for tensors, use `Graph.from_tensors`."
            )
        is_hetero = hasattr(data, "node_types")
        node_stores = data.node_items() if is_hetero else [(NODE, data)]
        edge_stores = data.edge_items() if is_hetero else [(RELATION, data)]
        offsets = dict(sizes)
        for name, store in node_stores:
            count = store.num_nodes or 0
            table = {"id": sizes[name] + np.arange(count), "graph": np.full(count, number)}
            node_parts[name].append(table | _features(number, store, "x", count))
            sizes[name] += count
        for relation, store in edge_stores:
            edge_parts[relation].append(_edges(number, relation, store, offsets, sizes))
        graph = {"id": np.array([number])}
        if "y" in data.stores[0]:
            graph["y"] = to_numpy(data["y"]).reshape(1, -1)
        graph_parts.append(graph)
    if not graph_parts:
        raise InputError("The sequence of graphs is empty.")
    nodes = {name: _join(name, parts) for name, parts in node_parts.items()}
    edges = {relation: _join(relation, parts) for relation, parts in edge_parts.items()}
    graphs = _join(None, graph_parts)
    if "y" in graphs:
        graphs["y"] = _label(graphs["y"], sum(sizes.values()))
    return write_collection(folder, nodes, edges, graphs)


def _edges(
    number: int, relation: Relation, store: Any, offsets: dict[str, int], sizes: dict[str, int]
) -> Columns:
    """Return one graph's edges. Its nodes have the ids from `offsets` up to `sizes`."""
    pairs = to_numpy(store["edge_index"]) if "edge_index" in store else np.empty((2, 0), int)
    if pairs.ndim != 2 or len(pairs) != 2:
        raise InputError(f"Graph {number}: edge_index has shape {pairs.shape}, not [2, edges].")
    table = _features(number, store, "edge_attr", pairs.shape[1])
    src_type, _, dst_type = relation
    for end, node_type, ids in (("src", src_type, pairs[0]), ("dst", dst_type, pairs[1])):
        table[end] = offsets.get(node_type, 0) + ids
        if len(ids) and (ids.min() < 0 or table[end].max() >= sizes[node_type]):
            raise InputError(f"Graph {number}: edge_index names a node that it lacks.")
    return table


def _label(y: np.ndarray, num_nodes: int) -> np.ndarray:
    binary = np.isin(y[~np.isnan(y)], (0, 1)).all()
    if y.shape[1] > 1 and y.dtype.kind == "i" and (not binary or y.size == num_nodes):
        raise InputError(
            f"Each graph's y has {y.shape[1]} integers, which may be labels of its nodes. Give one "
            "class for a graph, or floats: 0s and 1s for several labels, or numbers to regress."
        )
    if binary and y.shape[1] == 1:  # PyG's datasets store a binary class as a float
        return np.ma.array(np.nan_to_num(y).astype(np.int64), mask=np.isnan(y))
    return y


def _features(number: int, store: Any, name: str, count: int) -> Columns:
    if name not in store or not count:
        return {}
    rows = to_numpy(store[name])
    if len(rows) != count:
        raise InputError(
            f"Graph {number}: {name} has {len(rows)} rows, where {count} are expected."
        )
    return {"x": rows.reshape(count, -1)}


def _join(key: str | Relation | None, parts: list[Columns]) -> Columns:
    """Concatenate the graphs' parts of one table. Parts with no rows may lack columns."""
    with_rows = [part for part in parts if any(len(values) for values in part.values())]
    parts = with_rows or parts[:1]
    shapes = [{name: values.shape[1:] for name, values in part.items()} for part in parts]
    for shape in shapes:
        if shape != shapes[0]:
            raise InputError(
                f"The graphs differ in the attributes of {key or 'the graph itself'}: one has "
                f"{shapes[0]}, and another {shape}. Give all the same, with one `y` for a graph."
            )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
