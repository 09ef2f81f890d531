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


def convert(sequence: Any, folder: Path) -> dict[str, Any]:
    """`x`, `edge_index`, `edge_attr` and the graph's `y`. A graph's id is its position."""
    parts: dict[Any, list[Columns]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for number in range(len(sequence)):
        data = sequence[number]
        if not hasattr(data, "node_stores"):
            raise InputError(
                f"Item {number} of the source is {type(data).__name__}. A sequence must hold PyG "
                "`Data` or `HeteroData`; for tensors, use `Graph.from_tensors`."
            )
        typed, firsts = hasattr(data, "node_types"), dict(sizes)
        for name, store in data.node_items() if typed else [(NODE, data)]:
            count = store.num_nodes or 0
            table = {"id": sizes[name] + np.arange(count), "graph": np.full(count, number)}
            parts[name].append(table | _rows(number, store, "x", count))
            sizes[name] += count
        for relation, store in data.edge_items() if typed else [(RELATION, data)]:
            pairs = (
                to_numpy(store["edge_index"]) if "edge_index" in store else np.empty((2, 0), int)
            )
            if pairs.ndim != 2 or len(pairs) != 2:
                raise InputError(
                    f"Graph {number}: edge_index has shape {pairs.shape}, not [2, edges]."
                )
            table = _rows(number, store, "edge_attr", pairs.shape[1])
            for end, name, ids in zip(("src", "dst"), relation[::2], pairs):
                table[end] = firsts.get(name, 0) + ids
                if len(ids) and (ids.min() < 0 or table[end].max() >= sizes[name]):
                    raise InputError(f"Graph {number}: edge_index names a node that it lacks.")
            parts[relation].append(table)
        label = {"y": to_numpy(data["y"]).reshape(1, -1)} if "y" in data.stores[0] else {}
        parts[None].append({"id": np.array([number]), **label})
    if not parts:
        raise InputError("The sequence of graphs is empty.")
    tables = {key: _join(key, each) for key, each in parts.items()}
    nodes = {key: table for key, table in tables.items() if isinstance(key, str)}
    edges = {key: table for key, table in tables.items() if isinstance(key, tuple)}
    if "y" in (graphs := tables[None]):
        graphs["y"] = _label(graphs["y"], sum(sizes.values()))
    return write_collection(folder, nodes, edges, graphs)


def _label(y: np.ndarray, num_nodes: int) -> np.ndarray:
    binary = np.isin(y[~np.isnan(y)], (0, 1)).all()
    if y.shape[1] > 1 and y.dtype.kind == "i" and (not binary or y.size == num_nodes):
        raise InputError(
            f"Each graph's y has {y.shape[1]} integers, which may be labels of its nodes. Give one "
            "class for a graph, or floats: 0s and 1s for several labels, or numbers to regress."
        )
    # PyG's datasets store a binary class as a float.
    single = binary and y.shape[1] == 1
    return np.ma.array(np.nan_to_num(y).astype(np.int64), mask=np.isnan(y)) if single else y


def _rows(number: int, store: Any, name: str, count: int) -> Columns:
    if name not in store or not count:
        return {}
    if len(rows := to_numpy(store[name])) != count:
        raise InputError(f"Graph {number}: {name} has {len(rows)} rows, where {count} are due.")
    return {"x": rows.reshape(count, -1)}


def _join(key: Any, parts: list[Columns]) -> Columns:
    parts = [part for part in parts if len(next(iter(part.values())))] or parts[:1]
    shapes = [{name: values.shape[1:] for name, values in part.items()} for part in parts]
    for shape in shapes:
        if shape != shapes[0]:
            raise InputError(
                f"The graphs differ in the attributes of {key or 'the graph itself'}: one has "
                f"{shapes[0]}, and another {shape}. Give all the same, with one `y` for a graph."
            )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
