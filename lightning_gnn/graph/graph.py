"""The one graph type, in memory or mapped from disk."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError, check_choice
from lightning_gnn.features.frame import Frame
from lightning_gnn.graph import tensors
from lightning_gnn.graph.attributes import as_features, describe_features
from lightning_gnn.graph.schema import SPLITS, Relation, Schema
from lightning_gnn.graph.shard import Shard
from lightning_gnn.graph.storage import Build
from lightning_gnn.graph.stores import EdgeStore, GraphStore, NodeStore, Store, as_ids
from lightning_gnn.kernels.interface import NO_MASK


class Graph:
    """A typed graph with features, labels and splits.

    Make one with `build_dataset`, `Graph.open` or `Graph.from_tensors`. Ids are dense per node
    type and per relation. The type or relation may be left out where there is only one.
    """

    def __init__(
        self,
        schema: Schema,
        nodes: dict[str, NodeStore],
        edges: dict[Relation, EdgeStore],
        graphs: GraphStore | None = None,
        build: Build | None = None,
    ) -> None:
        self.schema = schema
        self.node_stores = nodes
        self.edge_stores = edges
        self.graph_store = graphs
        self._build = build  # holding it keeps a rebuild from removing the files
        self._additions: tuple[Any, ...] | None = None  # the call of `with_features` that made it

    @classmethod
    def open(cls, root: str | os.PathLike[str]) -> Graph:
        """Map a built dataset. All processes on a machine share one copy, in the page cache."""
        build = Build.open(Path(root))
        return cls(*build.load(), build)

    @classmethod
    def from_tensors(
        cls,
        edge_index: Any,
        *,
        num_nodes: int | Mapping[str, int] | None = None,
        x: Any = None,
        y: Any = None,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        features: Mapping[Any, Any] | None = None,
        edge_features: Any = None,
        edge_weight: Any = None,
        edge_time: Any = None,
        node_time: Any = None,
        edge_y: Any = None,
        positives: Any = None,
        negatives: Any = None,
        graph_index: Any = None,
        graph_y: Any = None,
        direction: str = "in",
    ) -> Graph:
        """A graph in memory that keeps the caller's node and edge numbering.

        For a heterogeneous graph, each argument is a dict by node type or by relation triple.

        Args:
            edge_index: Sources over destinations, [2, edges].
            num_nodes: Defaults to the rows of the type's other tensors, else the highest id + 1.
            x: The node feature named "x". Contiguous CPU features are shared, not copied.
                Any feature may be a `FeatureStore`.
            y: Classes (negative: unlabelled), rows of 0s and 1s, or floats to regress.
            train, val, test: Node ids or boolean masks.
            features: More node features, by name.
            edge_features: Edge features by name, or one tensor, which is named "x".
            edge_y: Edge labels, of the same kinds as `y`.
            positives, negatives: Label edges for anchor tasks: anchors over targets, [2, pairs].
            graph_index, graph_y: Which small graph each node is in, and those graphs' labels.
            direction: "out" samples a node's out-edges, so that it hears from their destinations.
        """
        by_node = {"x": x, "y": y, "features": features, "node_time": node_time}
        by_node |= {"num_nodes": num_nodes, "train": train, "val": val, "test": test}
        by_edge = {"edge_features": edge_features, "edge_weight": edge_weight}
        by_edge |= {"edge_time": edge_time, "edge_y": edge_y}
        by_edge |= {"positives": positives, "negatives": negatives}
        by_node |= {"graph_index": graph_index}
        return cls(*tensors.assemble(edge_index, by_node, by_edge, graph_y, direction))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._additions:
            return _add_features, self._additions
        if self._build:
            return Graph.open, (self._build.folder,)
        stores = (self.node_stores, self.edge_stores, self.graph_store)
        return _restore, (self.schema, self.schema.id_maps, *stores)

    @property
    def path(self) -> Path | None:
        """The folder of this build; None for a graph in memory."""
        return self._build.folder if self._build else None

    @property
    def part(self) -> Shard | None:
        """For a spread dataset, which part of it this is; otherwise None."""
        return self._build.shard if self._build else None

    @property
    def needs_all_ranks(self) -> bool:
        """Whether reading it is collective, so that it can be read only in a cooperative run."""
        return self.part is not None

    @property
    def can_read_from_disk(self) -> bool:
        """Whether there are files on this machine that hold all rows of its stored features."""
        return self._build is not None and self.part is None

    @property
    def manifest(self) -> dict[str, Any]:
        """What the build has recorded; empty for a graph in memory."""
        return self._build.manifest if self._build else {}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two graphs that were made from the same contents with the same options."""
        if self._additions:
            added = tensors.fingerprint(self.schema, [Store(features=self._additions[1])])
            return hashlib.sha256((self._additions[0].fingerprint + added).encode()).hexdigest()
        if self._build:
            return self._build.manifest["fingerprint"]
        return tensors.fingerprint(
            self.schema, [*self.node_stores.values(), *self.edge_stores.values(), self.graph_store]
        )

    @property
    def flow(self) -> Graph:
        """The graph that is sampled by in-edges: this one, or its transpose."""
        return self if self.schema.direction == "in" else self._transposed

    @cached_property
    def _transposed(self) -> Graph:
        edges = {r[::-1]: s.transposed for r, s in self.edge_stores.items() if s.transposed}
        return Graph(self.schema.flow, self.node_stores, edges, self.graph_store, self._build)

    def file_of(self, array: Tensor) -> Path | None:
        """The file that one of the graph's arrays is mapped from, and is the end of."""
        return self._build.files.get(array.data_ptr()) if self._build else None

    def num_nodes(self, node_type: str | None = None) -> int:
        return self.schema.nodes[self.schema.node_type(node_type)].count

    def num_edges(self, relation: str | Relation | None = None) -> int:
        return self.schema.edges[self.schema.relation(relation)].count

    def node_features(self, node_type: str | None = None) -> Frame:
        """Every node's features, by name. Editing them never changes a stored dataset."""
        return self._nodes(node_type).features.to()

    def edge_features(self, relation: str | Relation | None = None) -> Frame:
        """Every edge's features, by name, in the order of edge ids."""
        return self._edges(relation).features.to()

    def with_features(
        self,
        features: Mapping[str, Any],
        node_type: str | None = None,
        *,
        relation: str | Relation | None = None,
    ) -> Graph:
        """A graph that also has these tensors, columns or `FeatureStore`s, by name and in the
        order of ids, on a node type or a relation. It shares everything else with this one.
        """
        key: Any = (
            self.schema.node_type(node_type) if relation is None else self.schema.relation(relation)
        )
        schema = self.schema.with_ids(self.schema.id_maps)
        schema.nodes, schema.edges = dict(schema.nodes), dict(schema.edges)
        graph = Graph(
            schema, dict(self.node_stores), dict(self.edge_stores), self.graph_store, self._build
        )
        types: Any = schema.nodes if relation is None else schema.edges
        stores: Any = graph.node_stores if relation is None else graph.edge_stores
        new = as_features(f"of {key!r}", features, types[key].count)
        frame = Frame(stores[key].features.columns | new.columns, new.num_rows)
        types[key] = replace(types[key], features=types[key].features | describe_features(new))
        stores[key] = replace(stores[key], features=frame)
        if other := getattr(stores[key], "transposed", None):
            if self.part:
                raise InputError(
                    f"{self.part}, which samples out-edges. Add the feature to its spec."
                )
            by_id = {name: getattr(stores[key], name) for name in ("label", "time", "weight")}
            stores[key].transposed = replace(other, features=frame, in_order=False, **by_id)
        graph._additions = (self, new, node_type, relation)
        return graph

    def labels(self, node_type: str | None = None) -> Tensor | None:
        """Every node's label, encoded as `schema.label` says; None if the type has none."""
        store = self._nodes(node_type)
        return None if store.label is None else store.whole(store.label)

    def edge_labels(self, relation: str | Relation | None = None) -> Tensor | None:
        """Every edge's label, in the order of edge ids; None if the relation has none."""
        store = self._edges(relation)
        return None if store.label is None else store.whole(store.label)

    def split(self, name: str, node_type: str | None = None) -> Tensor:
        """The node ids in "train", "val" or "test"."""
        check_choice("split", name, SPLITS)
        store = self._nodes(node_type)
        if name not in store.splits:
            return torch.empty(0, dtype=torch.int64)
        return store.whole(store.splits[name])

    def partitions(self, node_type: str | None = None) -> tuple[int, ...]:
        """Bounds: partition p holds the ids from entry p up to entry p + 1."""
        return self._nodes(node_type).partitions

    def original_ids(self, ids: Any, node_type: str | None = None) -> np.ndarray:
        """The user's ids for the graph's: an array of integers or of `str`."""
        name = self.schema.node_type(node_type)
        internal = as_ids(f"original_ids of {name!r}", ids, self.num_nodes(name))
        return self.schema.id_maps[name].original(internal)

    def internal_ids(self, original: Any, node_type: str | None = None) -> Tensor:
        """The graph's ids for the user's."""
        name = self.schema.node_type(node_type)
        if isinstance(original, Tensor):
            original = original.cpu().numpy()
        if isinstance(original, np.ndarray):
            original = original.ravel()
        else:  # NumPy would round a list that mixes integers above 2^63 with others
            original = [original] if isinstance(original, str | int) else list(original)
        found = self.schema.id_maps[name].internal(original)
        unknown = np.flatnonzero(found < 0)
        if len(unknown):
            raise InputError(
                f"{len(unknown):,} id(s) are not nodes of type {name!r}, "
                f"for example {str(original[unknown[0]])!r}."
            )
        return torch.from_numpy(found)

    def original_edge_ids(self, ids: Any, relation: str | Relation | None = None) -> Tensor:
        """Each edge's row in the user's table, from 0, counted through its files in order."""
        edges = torch.from_numpy(as_ids("original_edge_ids", ids, self.num_edges(relation)))
        store = self._edges(relation)
        if store.rows is None:
            return edges
        return torch.from_numpy(store.read_rows(store.rows, edges.numpy())).long()

    def original_graph_ids(self, ids: Any) -> np.ndarray:
        """The user's ids for those of a collection's small graphs."""
        if not self.graph_store:
            raise InputError("The dataset has no small graphs. Set `graph` on its node tables.")
        known = self.graph_store.ids
        return known.original(as_ids("original_graph_ids", ids, known.count))

    def find_edges(self, ids: Any, relation: str | Relation | None = None) -> tuple[Tensor, Tensor]:
        """The sources and the destinations of edges."""
        store = self._edges(relation)
        src, dst = store.ends(store.positions_of(as_ids("find_edges", ids, len(store.indices))))
        return torch.from_numpy(src), torch.from_numpy(dst)

    def has_edges(self, src: Any, dst: Any, relation: str | Relation | None = None) -> Tensor:
        """For each pair, whether an edge leads from `src` to `dst`."""
        src_type, _, dst_type = self.schema.relation(relation)
        src = as_ids("has_edges: src", src, self.num_nodes(src_type))
        dst = as_ids("has_edges: dst", dst, self.num_nodes(dst_type))
        if len(src) != len(dst):
            raise InputError(f"has_edges takes pairs, not {len(src)} src and {len(dst)} dst ids.")
        store = self._edges(relation)
        return torch.from_numpy(store.has(NO_MASK.kept, src, dst))

    def _nodes(self, node_type: str | None) -> NodeStore:
        return self.node_stores[self.schema.node_type(node_type)]

    def _edges(self, relation: str | Relation | None) -> EdgeStore:
        return self.edge_stores[self.schema.relation(relation)]

    def __repr__(self) -> str:
        nodes = {name: node.count for name, node in self.schema.nodes.items()}
        edges = {name: edge.count for name, edge in self.schema.edges.items()}
        return f"Graph(nodes={nodes}, edges={edges})"


def _add_features(graph: Graph, features: Frame, node_type: Any, relation: Any) -> Graph:
    return graph.with_features(features, node_type, relation=relation)


def _restore(schema: Schema, id_maps: Any, *stores: Any) -> Graph:
    return Graph(schema.with_ids(id_maps), *stores)
