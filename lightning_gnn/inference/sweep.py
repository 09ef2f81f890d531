"""One layer's pass over whole neighbourhoods, in chunks of bounded size."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from lightning_gnn.distributed.world import World
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.bits import chunks
from lightning_gnn.sampling.context import SamplingContext
from lightning_gnn.sampling.neighbors import Neighbors
from lightning_gnn.sampling.node_set import NodeSet
from lightning_gnn.sampling.sampler import Sampler
from lightning_gnn.tasks.seed_set import SeedSet, Step
from lightning_gnn.tasks.seeds import Seeds


class NodeChunk(NamedTuple):
    """Some of a rank's nodes. A hub is alone in its chunk, which may come in several `pieces`."""

    node_type: str
    start: int
    stop: int
    piece: int = 0
    pieces: int = 1


class ChunkSeeds(SeedSet):
    """For batches of one position for each rank, which stands for that rank's next chunk.

    `owned` has this rank's ids of the types to compute. A chunk has at most `budget` nodes and
    edges of `relations`, unless it is a hub and not `split_hubs`. Collective to make.
    """

    has_one_seed_per_position = False

    def __init__(
        self,
        graph: Graph,
        owned: Mapping[str, np.ndarray],
        relations: Collection[Relation],
        budget: int,
        split_hubs: bool,
        world: World,
    ) -> None:
        self._owned = owned
        self._ranks = world.size
        self.chunks: list[NodeChunk] = []
        for name, ids in owned.items():
            offsets = [graph.flow.edge_stores[r].indptr for r in relations if r[2] == name]
            self.chunks += _cut(name, ids, offsets, budget, split_hubs)
        # Every rank takes as many steps, so those with fewer chunks end on empty ones.
        steps = max(1, *world.gather(len(self.chunks)))
        self.chunks += [NodeChunk(next(iter(owned)), 0, 0)] * (steps - len(self.chunks))

    def __len__(self) -> int:
        return len(self.chunks) * self._ranks

    def take(self, step: Step) -> Seeds:
        chunk = self.chunks[step.number]
        ids = self._owned[chunk.node_type][chunk.start : chunk.stop]
        return Seeds({chunk.node_type: torch.from_numpy(ids)})


class ChunkSampler(Sampler):
    """Takes all edges of `relations` into a step's chunk, or that step's piece of them."""

    def __init__(self, chunks: list[NodeChunk], relations: Collection[Relation]) -> None:
        super().__init__(num_hops=1)
        self._chunks = chunks
        self._relations = relations

    def sample_relations(
        self, hop: int, frontier: dict[str, NodeSet], context: SamplingContext
    ) -> Iterable[Neighbors]:
        if self._chunks[context.step].pieces > 1:
            return super().sample_relations(hop, frontier, context)
        fanouts = dict.fromkeys(context.relations, 0) | dict.fromkeys(self._relations, -1)
        return context.all_neighbors(frontier, fanouts)

    def sample_hop(
        self, hop: int, nodes: NodeSet, relation: Relation, context: SamplingContext
    ) -> Neighbors:
        if relation not in self._relations:
            return context.neighbors(nodes, relation, fanout=0)
        chunk = self._chunks[context.step]
        degrees = context.degrees(nodes, relation)
        start = degrees * chunk.piece // chunk.pieces
        stop = degrees * (chunk.piece + 1) // chunk.pieces
        return context.neighbors_in_range(nodes, relation, start, stop)


def _cut(
    name: str, owned: np.ndarray, offsets: list[np.ndarray], budget: int, split_hubs: bool
) -> Iterator[NodeChunk]:
    for places in chunks(len(owned)):
        ids, first = owned[places], int(places[0])
        costs = np.ones_like(ids)  # a node costs as much as one of its edges
        for indptr in offsets:
            costs += indptr[ids + 1] - indptr[ids]
        totals = np.concatenate([[0], np.cumsum(costs)])
        start = 0
        while start < len(ids):
            stop = int(np.searchsorted(totals, totals[start] + budget, "right")) - 1
            stop = max(stop, start + 1)
            cost = int(totals[stop] - totals[start])
            pieces = (cost + budget - 1) // budget if split_hubs else 1
            for piece in range(pieces):
                yield NodeChunk(name, first + start, first + stop, piece, pieces)
            start = stop
