"""Checking a user's tensors and arranging them as a graph."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError, check_choice, check_int, suggest
from lightning_gnn.features.frame import Frame
from lightning_gnn.graph.attributes import (
    as_dense,
    as_features,
    as_finite,
    as_labels,
    as_rows,
    as_times,
    describe,
    unread,
)
from lightning_gnn.graph.csr import CSR, check_inside_graphs
from lightning_gnn.graph.ids import IdMap
from lightning_gnn.graph.schema import (
    DIRECTIONS,
    LABEL_EDGES,
    SPLITS,
    Relation,
    Schema,
)
from lightning_gnn.graph.sparse import entries_of, is_sparse_matrix
from lightning_gnn.graph.stores import (
    EdgeStore,
    GraphStore,
    NodeStore,
    Store,
    as_integers,
    check_range,
    invert,
    split_ids,
    transpose,
)
from lightning_gnn.kernels.cpu.csc import fill_csc, index_dtype

_NODE = "node"
_RELATION = (_NODE, "edge", _NODE)


def assemble(
    edge_index: Any,
    adj_t: Any,
    by_node: dict[str, Any],
    by_edge: dict[str, Any],
    graph_y: Any,
    direction: str,
) -> tuple[Schema, dict[str, NodeStore], dict[Relation, EdgeStore], GraphStore | None]:
    """The parts of a Graph from the arguments of `Graph.from_tensors`, by name."""
    by_node = {name: value for name, value in by_node.items() if value is not None}
    by_edge = {name: value for name, value in by_edge.items() if value is not None}
    if (edge_index is None) == (adj_t is None):
        raise InputError("Give the edges either as edge_index or as adj_t.")
    given_edges = edge_index if adj_t is None else adj_t
    if not isinstance(given_edges, Mapping):
        given_edges = {_RELATION: given_edges}
        by_node = {name: {_NODE: value} for name, value in by_node.items()}
        by_edge = {name: {_RELATION: value} for name, value in by_edge.items()}
    for name, value in (by_node | by_edge).items():
        if not isinstance(value, Mapping):
            raise InputError(f"edge_index is a dict by relation, so {name} must be a dict by type.")
    if adj_t is not None:
        given_edges = {r: _from_adj_t(r, m, by_node, by_edge) for r, m in given_edges.items()}
    pairs = {relation: _pairs(relation, value) for relation, value in given_edges.items()}
    types = {name for src, _, dst in pairs for name in (src, dst)}
    types.update(by_node.get("num_nodes", ()))
    for arguments, known in ((by_node, types), (by_edge, set(pairs))):
        for name, value in arguments.items():
            unknown = [key for key in value if key not in known]
            if unknown:
                raise InputError(
                    f"{name} has the key {unknown[0]!r}, which neither edge_index nor num_nodes "
                    f"has. {suggest(unknown[0], sorted(known))}"
                )

    ends: dict[str, list[np.ndarray]] = {name: [] for name in types}
    for (src, _, dst), (sources, destinations) in pairs.items():
        ends[src].append(sources)
        ends[dst].append(destinations)
    # Sorted, so that the order of the caller's dicts changes no batch.
    nodes = {name: _nodes(name, _pick(by_node, name), ends[name]) for name in sorted(types)}
    counts = {name: store.partitions[-1] for name, store in nodes.items()}
    edges = {r: _edges(r, pairs[r], _pick(by_edge, r), counts) for r in sorted(pairs)}
    check_choice("direction", direction, DIRECTIONS)
    if direction == "out":
        edges = {r: _with_transposed(store, counts[r[0]]) for r, store in edges.items()}
    graphs = _graphs(by_node.get("graph_index"), graph_y, nodes, edges)
    schema = Schema(
        {name: describe(store, counts[name]) for name, store in nodes.items()},
        {relation: describe(store, len(store.indices)) for relation, store in edges.items()},
        {name: IdMap(count) for name, count in counts.items()},
        describe(graphs, graphs.ids.count) if graphs else None,
        direction,
    )
    return schema, nodes, edges, graphs


def fingerprint(schema: Schema, stores: Iterable[Store | None]) -> str:
    digest = hashlib.sha256(json.dumps(schema.to_dict()).encode())

    def add(value: Any) -> None:
        if isinstance(value, Frame):  # a FeatureStore is known only by its shape and dtype
            add({name: column.storage for name, column in value.columns.items()})
        elif isinstance(value, dict):
            add(tuple(value.values()))
        elif isinstance(value, tuple):
            for part in value:
                add(part)
        elif isinstance(value, Tensor | np.ndarray) and len(value):
            digest.update(torch.as_tensor(value).view(-1).view(torch.uint8).numpy().data)

    for store in filter(None, stores):
        add({field.name: getattr(store, field.name) for field in fields(store)})
    return digest.hexdigest()


def _pick(arguments: dict[str, Any], key: Any) -> dict[str, Any]:
    return {name: value[key] for name, value in arguments.items() if value.get(key) is not None}


def _check_relation(name: str, relation: Any) -> None:
    if not isinstance(relation, tuple) or [type(part) for part in relation] != [str] * 3:
        raise InputError(
            f"{name} has the key {relation!r}. Use (source type, relation, destination type)."
        )


def _from_adj_t(
    relation: Any, adj_t: Any, by_node: dict[str, Any], by_edge: dict[str, Any]
) -> Tensor:
    """The matrix's edge_index. Its shape and its values are added to the other arguments."""
    _check_relation("adj_t", relation)
    matrix = entries_of(f"adj_t of {relation}", adj_t).transposed()
    counts = by_node["num_nodes"] = dict(by_node.get("num_nodes", {}))
    for name, size in zip(relation[::2], matrix.shape):
        if counts.setdefault(name, size) != size:
            raise InputError(
                f"adj_t of {relation} has the shape {matrix.shape[::-1]}, but there are "
                f"{counts[name]} {name!r} nodes. It needs a row for each destination, and a column "
                "for each source."
            )
    if matrix.has_values:
        are_weights = matrix.values.dim() == 1 and not (matrix.values < 0).any()
        argument = "edge_weight" if are_weights else "edge_features"
        given = by_edge[argument] = dict(by_edge.get(argument, {}))
        if given.get(relation) is not None:
            raise InputError(
                f"adj_t of {relation} has values, which are its {argument}, and {argument} is "
                "given too. To have both, give the edges as edge_index."
            )
        given[relation] = matrix.values
    return matrix.edge_index


def _pairs(relation: Any, value: Any, name: str = "edge_index") -> np.ndarray:
    _check_relation("edge_index", relation)
    if hasattr(value, "tocoo"):  # one of SciPy's sparse matrices
        value = np.stack(value.nonzero())
    elif is_sparse_matrix(value):
        raise InputError(
            f"{name} of {relation} is a sparse tensor. Give pairs as [2, edges]. The graph's own "
            "edges may instead be given as `adj_t=`, with a row for each destination."
        )
    pairs = as_integers(f"{name} of {relation}", value)
    if pairs.ndim != 2 or len(pairs) != 2:
        raise InputError(f"{name} of {relation} has shape {pairs.shape}. Give it as [2, edges].")
    return pairs


def _nodes(name: str, given: dict[str, Any], ends: list[np.ndarray]) -> NodeStore:
    features = dict(unread(given.get("features", {})))
    if "x" in given:
        features["x"] = given["x"]
    place = f"of node type {name!r}"
    features = {key: as_dense(f"Feature {key!r} {place}", rows) for key, rows in features.items()}
    y = as_dense(f"y {place}", given.get("y", ()))
    lengths = [len(rows) for rows in (*features.values(), y) if len(rows)]
    if "num_nodes" in given:
        count = check_int(f"num_nodes of {name!r}", given["num_nodes"], 0)
    elif lengths:
        count = lengths[0]
    else:
        count = 1 + max(int(ids.max()) if ids.size else -1 for ids in ends)
    return NodeStore(
        features=as_features(place, features, count),
        splits={s: split_ids(f"{s} {place}", given[s], count) for s in SPLITS if s in given},
        label=as_labels(f"y {place}", y, count) if "y" in given else None,
        time=as_times(f"node_time {place}", given.get("node_time"), count),
        partitions=(0, count),
    )


def _edges(
    relation: Relation, pairs: np.ndarray, given: dict[str, Any], counts: dict[str, int]
) -> EdgeStore:
    num_src, num_dst = counts[relation[0]], counts[relation[2]]
    count = pairs.shape[1]
    check_range(f"Sources in edge_index of {relation}", pairs[0], num_src)
    check_range(f"Destinations in edge_index of {relation}", pairs[1], num_dst)
    offset = index_dtype(count)
    indptr, out_degree = np.empty(num_dst + 1, offset), np.empty(num_src, offset)
    indices, order = np.empty(count, index_dtype(num_src)), np.empty(count, offset)
    src, dst = pairs[0].astype(indices.dtype), pairs[1].astype(index_dtype(num_dst))
    fill_csc(src, dst, indptr, indices, order, out_degree)
    features = given.get("edge_features", {})
    if not isinstance(features, Mapping):
        features = {"x": features}
    weight, label = given.get("edge_weight"), given.get("edge_y")
    label_edges = {}
    for name in LABEL_EDGES:
        if name not in given:
            continue
        anchors, targets = _pairs(relation, given[name], name)
        check_range(f"Anchors in {name} of {relation}", anchors, num_src)
        check_range(f"Targets in {name} of {relation}", targets, num_dst)
        label_edges[name] = CSR.of(anchors, targets, num_src)
    return EdgeStore(
        features=as_features(f"of {relation}", features, count),
        time=as_times(f"edge_time of {relation}", given.get("edge_time"), count),
        weight=None if weight is None else as_finite(f"edge_weight of {relation}", weight, count),
        label=None if label is None else as_labels(f"edge_y of {relation}", label, count),
        label_edges=label_edges,
        indptr=indptr,
        indices=indices,
        out_degree=torch.from_numpy(out_degree),
        ids=torch.from_numpy(order),
    )


def _with_transposed(store: EdgeStore, num_src: int) -> EdgeStore:
    arrays = transpose(store.indptr, store.indices, num_src, lambda _, *kind: np.empty(*kind))
    arrays["ids"] = store.ids_at(arrays["ids"])
    return store.with_transposed(arrays | {"positions": invert(arrays["ids"])})


def _graphs(
    index: Any, y: Any, nodes: dict[str, NodeStore], edges: dict[Relation, EdgeStore]
) -> GraphStore | None:
    """The store of a collection's small graphs. This also gives each node store its members."""
    if index is None and y is None:
        return None
    graph_of = {}
    for name, store in nodes.items():
        place = f"graph_index of node type {name!r}"
        if name not in (index or ()):
            raise InputError(f"{place} is missing. Give the small graph of every node.")
        integers = as_integers(place, index[name])
        graph_of[name] = as_rows(place, integers, store.partitions[-1]).numpy()
    count = 1 + max(int(ids.max(initial=0)) for ids in graph_of.values()) if y is None else len(y)
    for name, ids in graph_of.items():
        check_range(f"graph_index of node type {name!r}", ids, count)
        nodes[name].members = CSR.of(ids, np.arange(len(ids)), count)
    for r, csc in edges.items():
        src, dst = csc.ends(np.arange(len(csc.indices)))
        check_inside_graphs(f"edge_index of {r}", graph_of[r[0]][src], graph_of[r[2]][dst])
    label = None if y is None else as_labels("graph_y", y, count)
    return GraphStore(features=Frame(num_rows=count), label=label, ids=IdMap(count))
