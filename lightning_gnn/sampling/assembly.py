"""From the arrays of a hop to a `Block`, whose features are lazy."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gnn.distributed.routing import RoutedIds
from lightning_gnn.features.column import Column, Locate
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.device import Device
from lightning_gnn.kernels.interface import Ids, SampledEdges
from lightning_gnn.sampling.adjacency import Adjacency
from lightning_gnn.sampling.block import Block, Edges, Nodes
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.sampling.timeline import StaticIndex


class Expanded(NamedTuple):
    frontier: dict[str, Ids]
    drawn: dict[Relation, SampledEdges]
    indices: dict[Relation, Tensor]  # each edge's position among the sources
    sources: RoutedIds


class Assembler:
    """`locate` gives the tier of a feature, and `beside_ids` that of an array which is read where
    the sampled ids are.
    """

    def __init__(
        self,
        graph: Graph,
        messages: MessageGraph,
        float_dtype: torch.dtype | None,
        locate: Locate,
        beside_ids: Locate,
        triton: Device | None,
    ) -> None:
        self._graph, self._messages, self._triton = graph, messages, triton
        self._beside_ids = beside_ids
        stores = [*graph.node_stores.items(), *graph.edge_stores.items()]
        self._frames = {key: store.inputs(float_dtype).located(locate) for key, store in stores}

    def block(self, hop: Expanded, lost: dict[Relation, Tensor], timeline: StaticIndex) -> Block:
        nodes = self.nodes(hop.sources.wanted, timeline)
        edges = {
            r: self._edges(r, hop.drawn[r], hop.indices[r], nodes[r[0]], lost.get(r))
            for r in hop.drawn
        }
        return Block(self._graph.schema, nodes, counts_of(hop.frontier), edges, hop.sources.route)

    def nodes(self, rows: dict[str, Ids], timeline: StaticIndex) -> dict[str, Nodes]:
        nodes = {}
        for name in self._graph.node_stores:
            ids, times = timeline.split(rows[name])
            cutoffs = None if times is None else torch.from_numpy(times)
            nodes[name] = Nodes(ids.exact, self._frames[name].at(ids.exact), cutoffs)
        return nodes

    def _edges(
        self,
        relation: Relation,
        drawn: SampledEdges,
        indices: Tensor,
        sources: Nodes,
        lost: Tensor | None,
    ) -> Edges:
        store, beside = self._graph.edge_stores[relation], self._beside_ids
        out_degree = Column(beside(self._messages.out_degree[relation]), sources.ids)
        if sources.times is not None:
            out_degree = Column(torch.ones_like(sources.ids))  # the true one would tell the future
        adjacency = Adjacency(
            drawn.indptr,
            indices,
            num_src=len(sources.ids),
            same_type=relation[0] == relation[2],
            src_degree=out_degree,
            dst_degree=Column(drawn.degrees),
            triton=self._triton,
            hidden=None if lost is None else (sources.ids, lost),
        )
        if store.ids is None:
            ids = Column(drawn.positions, dtype=torch.int64)
        else:
            ids = Column(beside(store.ids), drawn.positions, torch.int64)
        rows = Column(drawn.positions, dtype=torch.int64) if store.in_order else ids
        labels, times, weights = (
            None if array is None else Column(beside(array), rows)
            for array in (store.label, store.time, store.weight)
        )
        return Edges(adjacency, ids, self._frames[relation].at(rows), labels, times, weights)


def counts_of(ids: dict[str, Ids]) -> dict[str, int]:
    return {name: len(values) for name, values in ids.items()}
