"""Collections of small graphs, written as Parquet tables with a spec."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Relation

Columns = dict[str, np.ndarray]
_NODE, _RELATION = "node", ("node", "edge", "node")
_MAX_CATEGORIES = 10_000


def from_tu(prefix: Path, folder: Path) -> dict[str, Any]:
    """The TU layout: `prefix`_A.txt and its fellows. Nodes and graphs keep their ids, from 1."""
    graph_of = _read(prefix, "graph_indicator", np.int64, width=1)
    pairs = _read(prefix, "A", np.int64, width=2)
    for name, values in (("graph_indicator", graph_of), ("A", pairs)):
        if len(bad := values[(values < 1) | (values > len(graph_of))]):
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
    return _write(folder, {_NODE: nodes}, {_RELATION: edges}, graphs)


def from_pyg(sequence: Any, folder: Path) -> dict[str, Any]:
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
        for name, store in data.node_items() if typed else [(_NODE, data)]:
            count = store.num_nodes or 0
            table = {"id": sizes[name] + np.arange(count), "graph": np.full(count, number)}
            parts[name].append(table | _rows(number, store, "x", count))
            sizes[name] += count
        for relation, store in data.edge_items() if typed else [(_RELATION, data)]:
            pairs = _numpy(store["edge_index"]) if "edge_index" in store else np.empty((2, 0), int)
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
        label = {"y": _numpy(data["y"]).reshape(1, -1)} if "y" in data.stores[0] else {}
        parts[None].append({"id": np.array([number]), **label})
    if not parts:
        raise InputError("The sequence of graphs is empty.")
    tables = {key: _join(key, each) for key, each in parts.items()}
    nodes = {key: table for key, table in tables.items() if isinstance(key, str)}
    edges = {key: table for key, table in tables.items() if isinstance(key, tuple)}
    if "y" in (graphs := tables[None]):
        graphs["y"] = _label(graphs["y"], sum(sizes.values()))
    return _write(folder, nodes, edges, graphs)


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


def _numpy(tensor: Any) -> np.ndarray:
    tensor = torch.as_tensor(tensor).detach().cpu().to_dense()
    return (tensor.float() if tensor.is_floating_point() else tensor.long()).numpy()


def _rows(number: int, store: Any, name: str, count: int) -> Columns:
    if name not in store or not count:
        return {}
    if len(rows := _numpy(store[name])) != count:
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
    if rows not in (None, len(values)) or (len(values) and width not in (None, values.shape[1])):
        due = f"{rows:,} rows" if rows is not None else f"{width} column(s)"
        raise InputError(f"{path} has the shape {values.shape}, where {due} are due.")
    return values.reshape(len(values), width or values.shape[1])


def _one_hot(path: str, labels: np.ndarray) -> np.ndarray:
    values = np.unique(labels)
    if len(values) > _MAX_CATEGORIES:
        raise InputError(f"{path} has over {_MAX_CATEGORIES:,} labels. Give them as attributes.")
    return labels[:, None] == values


def _write(
    folder: Path, nodes: dict[str, Columns], edges: dict[Relation, Columns], graphs: Columns
) -> dict[str, Any]:
    def table(name: str, columns: Columns) -> dict[str, Any]:
        arrays = {key: _arrow(values) for key, values in columns.items()}
        pq.write_table(pa.table(arrays), path := folder / f"{name}.parquet")
        return {"files": path, "features": ["x"] if "x" in columns else None}

    spec: dict[str, Any] = {"nodes": {}, "edges": {}}
    spec["graphs"] = table("graphs", graphs) | {"id": "id", "label": "y" if "y" in graphs else None}
    for i, (name, columns) in enumerate(nodes.items()):
        spec["nodes"][name] = table(f"nodes-{i}", columns) | {"id": "id", "graph": "graph"}
    for i, ((src, name, dst), columns) in enumerate(edges.items()):
        shared = sum(relation[1] == name for relation in edges) > 1
        ends = {"src": {"type": src, "column": "src"}, "dst": {"type": dst, "column": "dst"}}
        spec["edges"][f"{src}_{name}_{dst}" if shared else name] = (
            table(f"edges-{i}", columns) | ends
        )
    return spec


def _arrow(values: np.ndarray) -> Any:
    if values.ndim == 1 or values.shape[1] == 1:
        return pa.array(values.ravel())
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
