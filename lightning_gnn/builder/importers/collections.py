"""Sequences of small PyG graphs."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers.pyg import (
    Attributes,
    PygGraph,
    key_for_weights,
    warn_of_unread,
)
from lightning_gnn.builder.importers.tables import (
    Columns,
    check_node_count,
    to_numpy,
    write_collection,
)
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Relation


def convert(sequence: Any, folder: Path) -> dict[str, Any]:
    """Write the graphs' nodes, edges and labels as tables, and return their spec.

    A graph's id is its position in the sequence.
    """
    node_parts: dict[str, list[Columns]] = defaultdict(list)
    edge_parts: dict[Relation, list[Columns]] = defaultdict(list)
    graph_parts: list[Columns] = []
    sizes: dict[str, int] = defaultdict(int)  # the nodes so far, by type
    unread: set[str] = set()
    for number in range(len(sequence)):
        data = sequence[number]
        if not hasattr(data, "node_stores"):
            raise InputError(
                f"Item {number} of the source is {type(data).__name__}. A sequence must hold PyG "
                "`Data` or `HeteroData`; for tensors, use `Graph.from_tensors`."
            )
        graph = PygGraph(f"Graph {number}", data)
        offsets = dict(sizes)
        for name, attributes in graph.nodes.items():
            count = graph.counts[name]
            check_node_count(graph.place, count, 0)
            table = {"id": sizes[name] + np.arange(count), "graph": np.full(count, number)}
            node_parts[name].append(table | _features(number, attributes, "x", count))
            sizes[name] += count
        for relation in graph.edges:
            edge_parts[relation].append(_edges(number, graph, relation, offsets))
        row = {"id": np.array([number])}
        if "y" in graph.own:
            row["y"] = to_numpy(graph.own.pop("y")).reshape(1, -1)
        graph_parts.append(row)
        unread.update(graph.unread())
    if not graph_parts:
        raise InputError("The sequence of graphs is empty.")
    nodes = {name: _join(name, parts) for name, parts in node_parts.items()}
    edges = {
        relation: _join_edges(relation, parts, unread) for relation, parts in edge_parts.items()
    }
    graphs = _join(None, graph_parts)
    if "y" in graphs:
        graphs["y"] = _label(graphs["y"], sum(sizes.values()))
    warn_of_unread(unread)
    return write_collection(folder, nodes, edges, graphs)


def _edges(number: int, graph: PygGraph, relation: Relation, offsets: dict[str, int]) -> Columns:
    """Return one graph's edges. The ids of its nodes begin at `offsets`."""
    attributes = graph.edges[relation]
    src, dst = graph.pop_edge_index(relation)
    table = _features(number, attributes, "edge_attr", len(src))
    table["src"] = offsets.get(relation[0], 0) + src
    table["dst"] = offsets.get(relation[2], 0) + dst
    if "edge_weight" in attributes:
        weights = to_numpy(attributes["edge_weight"])
        if weights.size == len(src):  # any other stays unread
            table["weight"] = weights.reshape(-1)
            del attributes["edge_weight"]
    return table


def _join_edges(relation: Relation, parts: list[Columns], unread: set[str]) -> Columns:
    """Concatenate a relation's parts. If its weights have no place, add them to `unread`."""
    if not any("weight" in part for part in parts):
        return _join(relation, parts)
    for part in parts:
        part.setdefault("weight", np.ones(len(part["src"]), np.float32))
    table = _join(relation, parts)
    key = key_for_weights(table["weight"], "x" in table)
    if key == "features":
        table["x"] = table.pop("weight")
    elif key is None:
        del table["weight"]
        unread.add("edge_weight")
    return table


def _label(y: np.ndarray, num_nodes: int) -> np.ndarray:
    binary = np.isin(y[~np.isnan(y)], (0, 1)).all()
    if y.shape[1] > 1 and y.dtype.kind == "i" and (not binary or y.size == num_nodes):
        raise InputError(
            f"Each graph's y has {y.shape[1]} integers, which may be labels of its nodes. If so, "
            "join the graphs with PyG's `Batch.from_data_list`. If they are the graph's own, give "
            "them as floats: 0s and 1s for several labels, or numbers to regress."
        )
    if binary and y.shape[1] == 1:  # PyG's datasets store a binary class as a float
        return np.ma.array(np.nan_to_num(y).astype(np.int64), mask=np.isnan(y))
    return y


def _features(number: int, attributes: Attributes, name: str, count: int) -> Columns:
    given = attributes.pop(name, None)
    if given is None or not count:
        return {}
    rows = to_numpy(given)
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
