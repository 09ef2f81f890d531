"""One PyG graph's attributes, with a record of those that an import leaves unread."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lightning_gnn.builder.importers.tables import NODE, RELATION, to_numpy
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.sparse import Entries, entries_of, is_sparse_matrix

log = logging.getLogger(__name__)
Attributes = dict[str, Any]


class PygGraph:
    """A `Data` or `HeteroData` as dicts of attributes. An importer pops those that it reads.

    An `adj_t` or `adj` appears as `edge_index`, and its values as `edge_weight` or `edge_attr`.
    The three kinds of attributes of a `Data` are one dict.

    Attributes:
        own: The attributes of the whole graph.
        nodes: Those of each node type.
        edges: Those of each relation.
        counts: The number of nodes of each type.
    """

    def __init__(self, place: str, data: Any) -> None:
        self.place = place
        self.is_hetero = hasattr(data, "node_types")
        self.own: Attributes = dict(data.stores[0].items())
        self.nodes: dict[str, Attributes] = {NODE: self.own}
        self.edges: dict[Relation, Attributes] = {RELATION: self.own}
        node_stores = {NODE: data}
        if self.is_hetero:
            node_stores = dict(data.node_items())
            self.nodes = {name: dict(store.items()) for name, store in data.node_items()}
            self.edges = {relation: dict(store.items()) for relation, store in data.edge_items()}

        shapes = {}
        for relation, attributes in self.edges.items():
            matrix = self._pop_adjacency(relation, attributes)
            if matrix:
                _add_edges(attributes, matrix)
                shapes[relation] = matrix.shape
        self.counts: dict[str, int] = {}
        for name, store in node_stores.items():
            count = _num_nodes(self.nodes[name], store)
            if count is not None:
                self.counts[name] = count
        for relation, shape in shapes.items():
            self._fit_counts(relation, shape)
        for name in self.nodes:
            self.counts.setdefault(name, 0)

    def pop_edge_index(self, relation: Relation) -> np.ndarray:
        """Return a relation's checked `edge_index`, which is empty if it has none."""
        if "edge_index" not in self.edges[relation]:
            return np.empty((2, 0), np.int64)
        given = self.edges[relation].pop("edge_index")
        if is_sparse_matrix(given):
            raise InputError(
                f"{self.place}: edge_index of {relation} is a sparse matrix. Name it `adj_t` if "
                "its rows are the destinations, or `adj` if they are the sources."
            )
        pairs = to_numpy(given)
        if pairs.ndim != 2 or len(pairs) != 2:
            raise InputError(
                f"{self.place}: edge_index of {relation} has shape {pairs.shape}, not [2, edges]."
            )
        for node_type, ids in zip(relation[::2], pairs):
            count = self.counts.get(node_type, 0)
            outside = ids[(ids < 0) | (ids >= count)]
            if len(outside):
                raise InputError(
                    f"{self.place}: edge_index of {relation} names a node that it lacks: "
                    f"{outside[0]}, of {count:,} {node_type!r} nodes. Number the nodes from 0, and "
                    "set `num_nodes` for a type without features."
                )
        return pairs

    def unread(self) -> list[str]:
        """Name the attributes that nothing has popped."""
        names = list(self.own)
        if self.is_hetero:
            for key, attributes in [*self.nodes.items(), *self.edges.items()]:
                names += [f"{name} of {key!r}" for name in attributes]
        return names

    def _pop_adjacency(self, relation: Relation, attributes: Attributes) -> Entries | None:
        """Return the adjacency matrix with the sources as rows, if the edges are given as one."""
        if "edge_index" in attributes:
            return None
        if "adj_t" in attributes:
            place = f"{self.place}: adj_t of {relation}"
            return entries_of(place, attributes.pop("adj_t")).transposed()
        if "adj" in attributes:
            return entries_of(f"{self.place}: adj of {relation}", attributes.pop("adj"))
        return None

    def _fit_counts(self, relation: Relation, shape: tuple[int, int]) -> None:
        """Check a matrix's shape against the counts of nodes, or take unknown counts from it."""
        for node_type, size in zip(relation[::2], shape):
            self.nodes.setdefault(node_type, {})
            count = self.counts.setdefault(node_type, size)
            if count != size:
                raise InputError(
                    f"{self.place}: the matrix of {relation} has {shape[0]:,} sources and "
                    f"{shape[1]:,} destinations, but there are {count:,} {node_type!r} nodes. "
                    "`adj_t` has a row for each destination, and `adj` for each source."
                )


def key_for_weights(weights: np.ndarray, has_features: bool) -> str | None:
    """Return the spec's key that can hold an `edge_weight`. Nothing samples by a negative one."""
    if not (weights < 0).any():
        return "weight"
    return None if has_features else "features"


def warn_of_unread(names: Iterable[str]) -> None:
    listed = ", ".join(sorted(names))
    if listed:
        log.warning(
            "These attributes of the PyG source are not read: %s. To use one as a feature, join "
            "it to `x` or `edge_attr`. Splits and label edges can be given to the task.",
            listed,
        )


def _add_edges(attributes: Attributes, matrix: Entries) -> None:
    attributes["edge_index"] = matrix.edge_index
    if not matrix.has_values:
        return
    name = "edge_weight" if matrix.values.dim() == 1 else "edge_attr"
    given = attributes.setdefault(name, matrix.values)
    if not torch.equal(torch.as_tensor(given).cpu(), matrix.values):
        attributes["the adjacency matrix's values"] = matrix.values  # so that it counts as unread


def _num_nodes(attributes: Attributes, store: Any) -> int | None:
    if "num_nodes" in attributes:
        return int(attributes.pop("num_nodes"))
    x = attributes.get("x")
    if is_sparse_matrix(x):  # PyG counts only the rows of torch's tensors
        return entries_of("x", x).shape[0]
    return store.num_nodes
