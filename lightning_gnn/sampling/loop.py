"""The one sampling loop: from a batch's output nodes, hop by hop, to its input nodes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gnn.distributed.routing import Route, Routed, Router
from lightning_gnn.features.frame import Column, Frame, Reader
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.compact import compact
from lightning_gnn.kernels.cpu.draws import derive_key
from lightning_gnn.kernels.device import Device
from lightning_gnn.kernels.interface import Drawn, Ids, Kernels, Screen
from lightning_gnn.sampling.adjacency import Adjacency
from lightning_gnn.sampling.block import Block, Edges, Nodes
from lightning_gnn.sampling.messages import Messages, Positions
from lightning_gnn.sampling.sampler import Draw, Position, Request


@dataclass(frozen=True)
class Subgraph:
    """A batch's structure. Its features are still lazy."""

    blocks: list[Block]  # outermost hop first
    inputs: dict[str, Nodes]
    output_counts: dict[str, int]  # rows of the last layer
    output_route: Route | None  # in cooperative mode, from those rows to this rank's outputs
    output_rows: dict[str, Tensor]  # each output's row after that, unless they are in order


class _Hop(NamedTuple):
    frontier: dict[str, Ids]
    drawn: dict[Relation, Drawn]
    indices: dict[Relation, Tensor]  # each edge's position among the sources
    sources: Routed


@dataclass(frozen=True)
class BlockSampler:
    """Runs a sampler over a graph. Holds no state, so threads can share it."""

    graph: Graph
    messages: Messages
    draw: Draw
    num_hops: int
    kernels: Kernels
    router: Router
    pool: BufferPool
    floats: torch.dtype | None  # that floating features are cast to
    reader: Reader | None  # of rows onto a device
    triton: Device | None  # for the layers

    def sample(self, outputs: dict[str, Tensor], position: Position, hidden: Positions) -> Subgraph:
        """`outputs` has every node type, on the host.

        In cooperative mode this is collective, and the frontier is what this rank owns.
        """
        distinct, rows = {}, {}
        for name, ids in outputs.items():
            unique, (rows[name],) = compact([ids.numpy()], self.graph.num_nodes(name), self.pool)
            distinct[name] = Ids.of(self.kernels.from_host(unique), unique)
        last = self.router.route(distinct, _tag(*position))
        output_rows = {
            name: self._reorder(self.kernels.from_host(rows[name]), last.places.get(name)).long()
            for name in outputs
            if last.places or len(distinct[name]) < len(outputs[name])
        }

        screens, lost = self.messages.without(hidden)
        hops, frontier = [], last.owned
        for hop in range(self.num_hops):
            hops.append(self._expand(frontier, hop, position, screens))
            frontier = hops[-1].sources.owned
        self.kernels.resolve(frontier.values())

        blocks = [self._block(hop, lost) for hop in reversed(hops)]
        inputs = blocks[0].sources if blocks and not last.route else self._nodes(frontier)
        return Subgraph(blocks, inputs, _counts(last.owned), last.route, output_rows)

    def _expand(
        self,
        frontier: dict[str, Ids],
        hop: int,
        position: Position,
        screens: dict[Relation, Screen],
    ) -> _Hop:
        counted = {
            r: self.draw(Request(position, hop, r, store, screens[r], frontier[r[2]], self.kernels))
            for r, store in self.graph.edge_stores.items()
        }
        # The hop's one wait for a device: the last hop's node counts, and this one's edge counts.
        self.kernels.resolve([*frontier.values(), *counted.values()])
        drawn = {relation: edges.finish(len(edges)) for relation, edges in counted.items()}

        sources: dict[str, Ids] = {}
        indices: dict[Relation, Tensor] = {}
        for name, ids in frontier.items():
            relations = [relation for relation in drawn if relation[0] == name]
            parts = [ids.exact, *(drawn[relation].neighbors for relation in relations)]
            sources[name], local = self.kernels.compact(parts, self.graph.num_nodes(name))
            indices.update(zip(relations, local[1:]))
        routed = self.router.route(sources, _tag(*position, hop))
        indices = {r: self._reorder(local, routed.places.get(r[0])) for r, local in indices.items()}
        return _Hop(frontier, drawn, indices, routed)

    def _reorder(self, positions: Tensor, places: Tensor | None) -> Tensor:
        return positions if places is None else self.kernels.take(places, positions)

    def _block(self, hop: _Hop, lost: dict[Relation, Tensor]) -> Block:
        nodes = self._nodes(hop.sources.wanted)
        edges = {
            r: self._edges(r, hop.drawn[r], hop.indices[r], nodes[r[0]].ids, lost.get(r))
            for r in hop.drawn
        }
        return Block(self.graph.schema, nodes, _counts(hop.frontier), edges, hop.sources.route)

    def _nodes(self, ids: dict[str, Ids]) -> dict[str, Nodes]:
        nodes = {}
        for name, store in self.graph.node_stores.items():
            index = ids[name].exact
            nodes[name] = Nodes(
                index, Frame.select(store.features, index, self.floats, self.reader)
            )
        return nodes

    def _edges(
        self,
        relation: Relation,
        drawn: Drawn,
        indices: Tensor,
        sources: Tensor,
        lost: Tensor | None,
    ) -> Edges:
        store = self.graph.edge_stores[relation]
        adjacency = Adjacency(
            drawn.indptr,
            indices,
            num_src=len(sources),
            same_type=relation[0] == relation[2],
            src_degree=Column(self.messages.out_degree[relation], sources, reader=self.reader),
            dst_degree=Column(drawn.degrees),
            triton=self.triton,
            hidden=None if lost is None else (sources, lost),
        )
        if store.ids is None:
            ids = Column(drawn.positions, dtype=torch.int64)
        else:
            # Ids that are drawn on the host stay there, where staged edge features need them.
            on_device = self.reader and self.reader.holds(drawn.positions)
            reader = self.reader if on_device else None
            ids = Column(store.ids, drawn.positions, torch.int64, reader=reader)
        labels = None if store.label is None else Column(store.label, ids, reader=self.reader)
        features = Frame.select(store.features, ids, self.floats, self.reader)
        return Edges(adjacency, ids, features, labels)


def _counts(ids: dict[str, Ids]) -> dict[str, int]:
    return {name: len(values) for name, values in ids.items()}


def _tag(*position: int | str) -> int:
    return int(derive_key("route", *position)) >> 1
