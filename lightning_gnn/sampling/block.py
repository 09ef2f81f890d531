"""One layer's part of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_gnn.distributed.exchange import exchange
from lightning_gnn.distributed.routing import ExchangePlan
from lightning_gnn.errors import InputError
from lightning_gnn.features.column import Column, Move
from lightning_gnn.features.frame import Frame
from lightning_gnn.graph.schema import Relation, Schema
from lightning_gnn.kernels.eager import eager_members
from lightning_gnn.sampling.adjacency import Adjacency


@dataclass(frozen=True)
class Nodes:
    """Distinct nodes of one type."""

    ids: Tensor  # int64, in the graph
    features: Frame
    times: Tensor | None = None  # their cut-offs, in a temporal batch, where ids may repeat

    def moved(self, move: Move) -> Nodes:
        times = None if self.times is None else move.send(self.times)
        return Nodes(move.send(self.ids), self.features.moved(move), times)


@dataclass(frozen=True)
class Edges:
    """Sampled edges of one relation, grouped by destination."""

    adjacency: Adjacency
    ids: Column  # int64, in the graph
    features: Frame
    labels: Column | None
    times: Column | None
    weights: Column | None

    def moved(self, move: Move) -> Edges:
        parts: Any = (None if part is None else part.moved(move) for part in vars(self).values())
        return Edges(*parts)


@eager_members
class Block:
    """A bipartite graph from the nodes that a layer reads to those that it computes.

    Destinations are a prefix of sources. For a homogeneous graph the properties are single values;
    otherwise they are dicts that hold every node type or relation, empty ones too.
    """

    def __init__(
        self,
        schema: Schema,
        sources: dict[str, Nodes],
        dst_counts: dict[str, int],
        edges: dict[Relation, Edges],
        route: ExchangePlan | None,
    ) -> None:
        self.schema = schema
        # The typed form, whatever the graph. Users see it through the properties.
        self.sources = sources
        self.dst_counts = dst_counts
        self.edges = edges
        self.route = route

    def inputs(self, h: Any) -> tuple[Any, Any]:
        """`(h_src, h_dst)` for this layer, from `batch.x` or the previous layer's rows.

        A dict by node type gives a pair of dicts. In cooperative mode this is collective: `h` has
        the rows that this rank owns, and the other sources' rows come from their owners.
        """
        counts = {name: len(nodes.ids) for name, nodes in self.sources.items()}
        src = take_rows("block.inputs", h, counts, self.route)
        dst = {name: _head(rows, self.dst_counts[name]) for name, rows in src.items()}
        return like(h, src), like(h, dst)

    @property
    def src_ids(self) -> Any:
        return self.schema.unwrap({name: nodes.ids for name, nodes in self.sources.items()})

    @property
    def dst_ids(self) -> Any:
        return self.schema.unwrap({t: self.sources[t].ids[:n] for t, n in self.dst_counts.items()})

    @property
    def edge_ids(self) -> Any:
        return self.schema.unwrap({r: edges.ids.read() for r, edges in self.edges.items()})

    @property
    def edge_index(self) -> Any:
        """Positions in the sources over positions in the destinations: int64 [2, edges]."""
        return self._positions(self._edge_index)

    @property
    def adjacency(self) -> Any:
        """The same edges as CSC. This package's layers take it in place of `edge_index`."""
        return self._positions({r: edges.adjacency for r, edges in self.edges.items()})

    @property
    def edge_features(self) -> Any:
        return self.schema.unwrap({r: edges.features for r, edges in self.edges.items()})

    @property
    def edge_times(self) -> Any:
        """None for a relation that has none; likewise `edge_weights`."""
        return self.schema.unwrap({r: _read(edges.times) for r, edges in self.edges.items()})

    @property
    def edge_weights(self) -> Any:
        return self.schema.unwrap({r: _read(edges.weights) for r, edges in self.edges.items()})

    @property
    def src_times(self) -> Any:
        """In a temporal batch, the time of the seed that each source was reached from."""
        return self.schema.unwrap({name: nodes.times for name, nodes in self.sources.items()})

    @property
    def src_features(self) -> Any:
        return self.schema.unwrap({name: nodes.features for name, nodes in self.sources.items()})

    @cached_property
    def dst_features(self) -> Any:
        counts = self.dst_counts.items()
        return self.schema.unwrap({t: self.sources[t].features.head(n) for t, n in counts})

    def moved(self, move: Move, sources: dict[str, Nodes] | None = None) -> Block:
        """`sources` stands in for this block's own, where the caller has moved them already."""
        sources = sources or {name: nodes.moved(move) for name, nodes in self.sources.items()}
        edges = {relation: edges.moved(move) for relation, edges in self.edges.items()}
        return Block(
            self.schema, sources, self.dst_counts, edges, self.route and self.route.moved(move)
        )

    @cached_property
    def _edge_index(self) -> dict[Relation, Tensor]:
        return {relation: edges.adjacency.edge_index() for relation, edges in self.edges.items()}

    def _positions(self, typed: Mapping[Relation, Any]) -> Any:
        if self.route:
            self.route.usage.needed = True  # they point into the rows that `inputs` gives
        return self.schema.unwrap(typed)

    def __repr__(self) -> str:
        src = sum(len(nodes.ids) for nodes in self.sources.values())
        edges = sum(len(edges.ids) for edges in self.edges.values())
        return f"Block({src} sources, {sum(self.dst_counts.values())} destinations, {edges} edges)"


def take_rows(
    caller: str, h: Any, counts: Mapping[str, int], route: ExchangePlan | None
) -> dict[str, Any]:
    """A model's rows as a dict by node type, after the exchange if there is a route."""
    if not route:
        return typed_rows(caller, h, counts)
    rows = typed_rows(caller, h, route.owned_counts)
    return exchange(route, {t: v.read() if isinstance(v, Column) else v for t, v in rows.items()})


def typed_rows(caller: str, h: Any, counts: Mapping[str, int]) -> dict[str, Any]:
    """A model's rows as a dict by node type, checked against the row counts that are due."""
    if h is None:
        raise InputError(
            f"{caller} got None: the nodes have no feature 'x'. "
            "Give them inputs, such as `NodeEmbedding(schema, size)(batch.input_ids)`."
        )
    if not isinstance(h, Mapping):
        if len(counts) > 1:
            raise InputError(f"{caller} takes a dict by node type, with keys from {list(counts)}.")
        h = dict.fromkeys(counts, h)
    for name, rows in h.items():
        if name not in counts:
            raise InputError(f"{caller} got {name!r}, which is none of the types {list(counts)}.")
        if len(rows) != counts[name]:
            raise InputError(
                f"{caller} got {len(rows)} rows of type {name!r} where {counts[name]} are due. "
                "Run one layer for each of `batch.blocks`, in order, as in "
                "`h = conv(block.inputs(h), block.edge_index)`: "
                "the number of fan-outs must equal the number of layers."
            )
    return dict(h)


def like(given: Any, typed: dict[str, Any]) -> Any:
    """Undo `typed_rows`: a dict only if the caller gave one."""
    return typed if isinstance(given, Mapping) else next(iter(typed.values()))


def _read(column: Column | None) -> Tensor | None:
    return None if column is None else column.read()


def _head(rows: Tensor | Column, count: int) -> Tensor | Column:
    return rows.head(count) if isinstance(rows, Column) else rows[:count]
