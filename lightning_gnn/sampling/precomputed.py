"""The outermost block of a sampler with `precompute=True`: aggregates in place of edges."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.features.column import Column, Locate, Move, in_place
from lightning_gnn.features.watched import WatchedColumn, edits_of, have_equal_values
from lightning_gnn.graph.aggregates import Aggregates, Kind
from lightning_gnn.graph.schema import Relation
from lightning_gnn.sampling.adjacency import Adjacency
from lightning_gnn.sampling.block import Block, Edges, Nodes
from lightning_gnn.sampling.self_loops import BlockLoops


def refuse_edges(*_: Any) -> NoReturn:
    raise InputError(
        "With precompute=True the outermost block has aggregates and no edges, so `edge_index`, "
        "the edges' attributes, `to_pyg()`, attention and other libraries' layers cannot use it. "
        "Give `block.adjacency` to SAGEConv, GCNConv or GINConv of `lightning_gnn.nn`, or leave "
        "out precompute."
    )


@dataclass(frozen=True)
class AggregateReader:
    """Reads aggregates through the tiers that `locate` gives. A pickled copy has no tiers."""

    aggregates: Aggregates
    locate: Locate = in_place

    def column(self, relation: Relation, kind: Kind, ids: Tensor) -> Column:
        return Column(self.locate(self.aggregates.array(relation, kind)), ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return AggregateReader, (self.aggregates,)


class StoredInputs:
    """Checks that a layer's rows of one node type are those that the aggregates were made of."""

    def __init__(self, node_type: str, nodes: Nodes, is_featureless: bool) -> None:
        self._node_type = node_type
        self._nodes = nodes
        self._is_featureless = is_featureless
        self._accepted: tuple[Tensor | Column, int] | None = None  # many relations ask alike

    def at(self, nodes: Nodes) -> StoredInputs:
        return StoredInputs(self._node_type, nodes, self._is_featureless)

    def check(self, rows: Tensor | Column) -> None:
        if isinstance(rows, Column) and not (rows.is_lazy and self._is_feature(rows)):
            rows = rows.read()
        if not rows.dtype.is_floating_point:
            raise InputError(f"A layer takes floating rows, not {rows.dtype}. Cast them.")
        if isinstance(rows, Tensor) and rows.requires_grad:
            self._refuse("learned, or need a gradient")
        edits = edits_of(rows) if isinstance(rows, Tensor) else 0
        if self._accepted and self._accepted[0] is rows and self._accepted[1] == edits:
            return
        if not self._is_featureless:
            self._check_feature(rows)
        elif not isinstance(rows, Tensor) or rows.shape[1:] != (1,) or not (rows == 1).all():
            self._refuse('not the one column of ones that featureless="constant" gives')
        self._accepted = (rows, edits)

    def _is_feature(self, column: Column) -> bool:
        return not self._is_featureless and column is self._nodes.features.columns.get("x")

    def _check_feature(self, rows: Tensor | Column) -> None:
        feature = self._nodes.features.columns.get("x")
        if not isinstance(feature, WatchedColumn) or feature.is_edited():
            self._refuse("a feature 'x' that a transform or the model has replaced or edited")
        if isinstance(rows, Column) or rows is feature.read():
            return
        # Such as a cast or a flattened copy. Only the values can tell it from dropout.
        stored = feature.read().to(rows.device, rows.dtype)
        is_alike = len(rows) == len(stored) and rows.numel() == stored.numel()
        if not is_alike or not have_equal_values(rows, stored.reshape(rows.shape)):
            self._refuse("not the stored feature 'x': they are dropped out, learned or changed")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"precompute=True aggregates the stored inputs, but the first layer's rows of "
            f"{self._node_type!r} are {reason}. Give the layer `batch.x` as it is, give the "
            "relations from that type a last fan-out of 0, or leave out precompute. "
            "`graph.with_features` can store a changed feature."
        )


@dataclass(frozen=True)
class Aggregate:
    """One relation's aggregates over all edges, for the destinations of the outermost block."""

    relation: Relation
    ids: Tensor  # of the destinations, where they were sampled
    inputs: StoredInputs
    reader: AggregateReader
    columns: dict[Kind, Column] = field(default_factory=dict)

    def read(self, kind: Kind, src: Tensor | Column) -> Tensor:
        """What aggregating the layer's source rows would give, in their dtype and on their device.

        It raises unless `src` are the stored inputs. Do not edit the result.
        """
        self.inputs.check(src)
        if kind not in self.columns:
            self.reader.aggregates.wanted |= {(self.relation, kind)}  # for later batches
        return self.column(kind).read().to(src.device, src.dtype)

    def column(self, kind: Kind) -> Column:
        if kind not in self.columns:
            self.columns[kind] = self.reader.column(self.relation, kind, self.ids)
        return self.columns[kind]

    def moved(self, move: Move, inputs: StoredInputs) -> Aggregate:
        move.keep(self.ids)
        columns = {kind: column.moved(move) for kind, column in self.columns.items()}
        return replace(self, inputs=inputs, columns=columns)


class PrecomputedAdjacency(Adjacency):
    """Has the degrees, and `precomputed`. Asking for its edges is an error."""

    indptr = indices = property(refuse_edges)
    precomputed: Aggregate
    src_degree: Column
    dst_degree: Column

    def __init__(
        self,
        precomputed: Aggregate,
        src_degree: Column,
        dst_degree: Column,
        loops: BlockLoops | None,
    ) -> None:
        vars(self).update(  # as the base is frozen
            precomputed=precomputed,
            src_degree=src_degree,
            dst_degree=dst_degree,
            loops=loops,
            num_src=len(src_degree),
            same_type=precomputed.relation[0] == precomputed.relation[2],
        )

    @property
    def num_dst(self) -> int:
        return len(self.dst_degree)

    def counts(self) -> Tensor:
        """The edges that each destination's aggregate covers, which are all of them."""
        return self.dst_degree.read().int()

    def moved_with(self, move: Move, src_ids: Tensor, inputs: StoredInputs) -> PrecomputedAdjacency:
        return PrecomputedAdjacency(
            self.precomputed.moved(move, inputs),
            self.src_degree.moved(move),
            self.dst_degree.moved(move),
            None if self.loops is None else self.loops._replace(ids=src_ids),
        )

    def __repr__(self) -> str:
        return f"PrecomputedAdjacency({self.num_dst} destinations)"


class PrecomputedEdges(Edges):
    ids = features = labels = times = weights = property(refuse_edges)
    adjacency: PrecomputedAdjacency

    def __init__(self, adjacency: PrecomputedAdjacency) -> None:
        vars(self).update(adjacency=adjacency)

    def __repr__(self) -> str:
        return f"PrecomputedEdges({self.adjacency})"


class PrecomputedBlock(Block):
    """Its sources are its destinations, so in cooperative mode it exchanges nothing.

    A relation that the hop skips has ordinary `Edges`, which are empty.
    """

    def aggregates(self) -> Iterable[Aggregate]:
        for edges in self.edges.values():
            if isinstance(edges, PrecomputedEdges):
                yield edges.adjacency.precomputed

    def moved(self, move: Move, sources: dict[str, Nodes] | None = None) -> Block:
        if sources is None:
            sources = {name: nodes.moved(move) for name, nodes in self.sources.items()}
        checks = {each.relation[0]: each.inputs for each in self.aggregates()}
        checks = {name: inputs.at(sources[name]) for name, inputs in checks.items()}
        moved: dict[Relation, Edges] = {}
        for relation, edges in self.edges.items():
            src_ids = sources[relation[0]].ids
            if isinstance(edges, PrecomputedEdges):
                adjacency = edges.adjacency.moved_with(move, src_ids, checks[relation[0]])
                moved[relation] = PrecomputedEdges(adjacency)
            else:
                moved[relation] = edges.moved(move, src_ids)
        return PrecomputedBlock(self.schema, sources, self.dst_counts, moved, None)

    def __repr__(self) -> str:
        return f"Block({sum(self.dst_counts.values())} destinations, precomputed)"
