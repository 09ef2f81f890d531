"""The one sampling loop: from a batch's output nodes, hop by hop, to its input nodes."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_gnn.distributed.routing import ExchangePlan, Router
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.compact import compact
from lightning_gnn.kernels.cpu.rng import derive_key
from lightning_gnn.kernels.interface import EdgeMask, Ids, Kernels
from lightning_gnn.sampling.assembly import Assembler, Expanded, counts_of
from lightning_gnn.sampling.block import Block, Nodes
from lightning_gnn.sampling.message_graph import MessageGraph, Positions
from lightning_gnn.sampling.request import Draw, HopRequest, Position
from lightning_gnn.sampling.timeline import StaticIndex


@dataclass(frozen=True)
class Subgraph:
    """A batch's structure. Its features are still lazy."""

    blocks: list[Block]  # outermost hop first
    inputs: dict[str, Nodes]
    output_counts: dict[str, int]  # rows of the last layer
    output_route: ExchangePlan | None  # in cooperative mode, from those rows to this rank's outputs
    output_rows: dict[str, Tensor]  # each output's row after that, unless they are in order


class _Setting(NamedTuple):
    position: Position
    edge_masks: dict[Relation, EdgeMask]
    timeline: StaticIndex


@dataclass(frozen=True)
class BlockSampler:
    """Runs a sampler over a graph. Holds no state, so threads can share it."""

    graph: Graph  # as messages flow
    messages: MessageGraph
    draw: Draw
    num_hops: int
    kernels: Kernels
    router: Router
    pool: BufferPool
    assembler: Assembler

    def sample(
        self,
        outputs: dict[str, Tensor],
        position: Position,
        hidden: Positions,
        timeline: StaticIndex,
    ) -> Subgraph:
        """`outputs` has every node type, on the host.

        In cooperative mode this is collective, and the frontier is what this rank owns.
        """
        distinct, rows = {}, {}
        for name, ids in outputs.items():
            size = timeline.size(self.graph.num_nodes(name))
            unique, (rows[name],) = compact([timeline.of_outputs(name, ids)], size, self.pool)
            distinct[name] = Ids.of(self.kernels.from_host(unique), unique)
        last = self.router.route(distinct, _tag(*position.parts))
        output_rows = {
            name: self._reorder(self.kernels.from_host(rows[name]), last.places.get(name)).long()
            for name in outputs
            if last.places or len(distinct[name]) < len(outputs[name])
        }

        edge_masks, lost = self.messages.without(hidden)
        hops, frontier, setting = [], last.owned, _Setting(position, edge_masks, timeline)
        for hop in range(self.num_hops):
            hops.append(self._expand(frontier, hop, setting))
            frontier = hops[-1].sources.owned
        self.kernels.resolve(frontier.values())

        blocks = [self.assembler.block(hop, lost, timeline) for hop in reversed(hops)]
        alone = blocks and not last.route
        inputs = blocks[0].sources if alone else self.assembler.nodes(frontier, timeline)
        return Subgraph(blocks, inputs, counts_of(last.owned), last.route, output_rows)

    def _expand(self, frontier: dict[str, Ids], hop: int, setting: _Setting) -> Expanded:
        position, edge_masks, timeline = setting
        nodes = {name: timeline.split(rows) for name, rows in frontier.items()}
        counted = {
            r: self.draw(
                HopRequest(
                    position, hop, r, csc, edge_masks[r], *nodes[r[2]], self.kernels, self.pool
                )
            )
            for r, csc in self.graph.edge_stores.items()
        }
        # The hop's one wait for a device: the last hop's node counts, and this one's edge counts.
        self.kernels.resolve([*frontier.values(), *counted.values()])
        drawn = {relation: edges.finish(len(edges)) for relation, edges in counted.items()}

        sources: dict[str, Ids] = {}
        indices: dict[Relation, Tensor] = {}
        for name, ids in frontier.items():
            relations = [relation for relation in drawn if relation[0] == name]
            found = [timeline.of_neighbors(frontier[r[2]], drawn[r]) for r in relations]
            size = timeline.size(self.graph.num_nodes(name))
            sources[name], local = self.kernels.compact([ids.exact, *found], size)
            indices.update(zip(relations, local[1:]))
        routed = self.router.route(sources, _tag(*position.parts, hop))
        indices = {r: self._reorder(local, routed.places.get(r[0])) for r, local in indices.items()}
        return Expanded(frontier, drawn, indices, routed)

    def _reorder(self, positions: Tensor, places: Tensor | None) -> Tensor:
        return positions if places is None else self.kernels.take(places, positions)


def _tag(*position: int | str) -> int:
    return int(derive_key("route", *position)) >> 1
