"""One layer's pass over whole neighbourhoods, in chunks of bounded size."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from lightning_gnn.distributed.world import World
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.backend import as_pending
from lightning_gnn.kernels.cpu.bits import chunks
from lightning_gnn.kernels.cpu.neighbors import SampledArrays, check_block_edges
from lightning_gnn.kernels.cpu.pairs import expand
from lightning_gnn.kernels.interface import PendingSample
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.sampling.request import Draw, HopRequest
from lightning_gnn.sampling.sampler import Sampler
from lightning_gnn.tasks.seeds import Seeds
from lightning_gnn.tasks.task import SeedSet, Step


class NodeChunk(NamedTuple):
    """Some of a rank's nodes. A hub is alone in its chunk, which may come in several `pieces`."""

    node_type: str
    start: int
    stop: int
    piece: int = 0
    pieces: int = 1


class LayerSweep(Sampler, SeedSet):
    """As seeds for batches of one, it gives each rank its chunks; as their sampler, the edges.

    `owned` has this rank's ids of the types to compute. Collective to make.
    """

    def __init__(
        self,
        graph: Graph,
        owned: Mapping[str, np.ndarray],
        relations: Collection[Relation],
        budget: int,
        split_hubs: bool,
        world: World,
    ) -> None:
        super().__init__(1)
        self.messages, self._graph, self._owned = MessageGraph(graph), graph.flow, owned
        self._relations, self._budget, self._split_hubs = relations, budget, split_hubs
        self.chunks = [chunk for name in owned for chunk in self._cut(name)]
        steps, self._ranks = max(1, *world.gather(len(self.chunks))), world.size
        self.chunks += [NodeChunk(next(iter(owned)), 0, 0)] * (steps - len(self.chunks))

    def __len__(self) -> int:
        return len(self.chunks) * self._ranks

    def take(self, step: Step) -> Seeds:
        name, start, stop, *_ = self.chunks[step.position.step]
        ids = {name: torch.from_numpy(self._owned[name][start:stop])}
        none = torch.from_numpy(np.empty(0, np.int64))
        return Seeds(ids, {}, dict.fromkeys(self._graph.schema.nodes, none) | ids)

    def digest(self) -> str:
        return str(self.chunks)

    def bind(self, graph: Graph) -> Draw:
        return self._edges

    def _edges(self, request: HopRequest) -> PendingSample:
        chunk, nodes = self.chunks[request.position.step], request.frontier.exact.numpy()
        starts = request.store.indptr[nodes].astype(np.int64)
        degrees = request.store.indptr[nodes + 1] - starts
        taken = degrees * (request.relation in self._relations)
        first, last = (taken * piece // chunk.pieces for piece in (chunk.piece, chunk.piece + 1))
        offsets = np.concatenate([[0], np.cumsum(last - first)])
        check_block_edges(offsets[-1], -1)
        positions = expand(starts + first, last - first)
        neighbors = request.store.indices[positions]
        return as_pending(SampledArrays(offsets.astype(np.int32), positions, neighbors, degrees))

    def _cut(self, name: str) -> Iterator[NodeChunk]:
        """A node costs as much as one of its edges."""
        offsets = [self._graph.edge_stores[r].indptr for r in self._relations if r[2] == name]
        for places in chunks(len(self._owned[name])):
            ids, first, start = self._owned[name][places], int(places[0]), 0
            costs = sum((each[ids + 1] - each[ids] for each in offsets), np.ones_like(ids))
            ends = np.concatenate([[0], np.cumsum(costs)])
            while start < len(ids):
                stop = int(np.searchsorted(ends, ends[start] + self._budget, "right")) - 1
                stop = max(stop, start + 1)
                pieces = (
                    -int(-(ends[stop] - ends[start]) // self._budget) if self._split_hubs else 1
                )
                yield from (
                    NodeChunk(name, first + start, first + stop, i, pieces) for i in range(pieces)
                )
                start = stop
