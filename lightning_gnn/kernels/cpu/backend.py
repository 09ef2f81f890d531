"""The Numba kernels behind the common interface."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.buckets import bucket_by_owner
from lightning_gnn.kernels.cpu.frontier import extend_frontier, pair_sources, split_pairs
from lightning_gnn.kernels.cpu.gather import gather_rows
from lightning_gnn.kernels.cpu.neighbors import SampledArrays, sample_neighbors
from lightning_gnn.kernels.cpu.ordered_sampling import sample_in_order
from lightning_gnn.kernels.cpu.priority_sampling import sample_by_priority
from lightning_gnn.kernels.interface import (
    NO_MASK,
    Draw,
    EdgeMask,
    EdgeOrder,
    Ids,
    Kernels,
    PendingSample,
    PriorityKeys,
    SampledEdges,
    Sized,
)


def as_pending(arrays: SampledArrays) -> PendingSample:
    edges = SampledEdges(*map(torch.from_numpy, arrays))
    return PendingSample(len(edges.positions), lambda _: edges)


class CpuKernels(Kernels):
    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool

    def sample_neighbors(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        frontier: Ids,
        draw: Draw,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        nodes = frontier.exact.numpy()
        return as_pending(sample_neighbors(indptr, indices, nodes, draw, self._pool, edge_mask))

    def sample_in_order(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        order: EdgeOrder,
        frontier: Ids,
        cutoffs: Tensor | None,
        draw: Draw,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        nodes = frontier.exact.numpy()
        limits = None if cutoffs is None else cutoffs.numpy()
        return as_pending(
            sample_in_order(indptr, indices, order, nodes, limits, draw, self._pool, edge_mask)
        )

    def sample_by_priority(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        frontier: Ids,
        fanout: int,
        priorities: PriorityKeys,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        nodes = frontier.exact.numpy()
        return as_pending(
            sample_by_priority(indptr, indices, nodes, fanout, priorities, self._pool, edge_mask)
        )

    def extend(
        self, known: Tensor, parts: Sequence[Tensor], num_nodes: int
    ) -> tuple[Ids, list[Tensor]]:
        arrays = [part.numpy() for part in parts]
        ids, positions = extend_frontier(known.numpy(), arrays, num_nodes, self._pool)
        return Ids.of(torch.from_numpy(ids)), [torch.from_numpy(part) for part in positions]

    def pair_sources(self, edges: SampledEdges, pairs: Tensor, shift: int) -> Tensor:
        out = self._pool.array(len(edges.neighbors), np.int64)
        pair_sources(edges.indptr.numpy(), edges.neighbors.numpy(), pairs.numpy(), shift, out)
        return torch.from_numpy(out)

    def split_pairs(self, pairs: Tensor, shift: int, cutoffs: Tensor) -> tuple[Tensor, Tensor]:
        nodes, times = (self._pool.array(len(pairs), np.int64) for _ in range(2))
        split_pairs(pairs.numpy(), shift, cutoffs.numpy(), nodes, times)
        return torch.from_numpy(nodes), torch.from_numpy(times)

    def bucket(
        self, ids: Tensor, bounds: np.ndarray, rank: int, size: int, shift: int = 0
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        ordered, places, counts = bucket_by_owner(
            ids.numpy(), bounds, rank, size, self._pool, shift
        )
        return torch.from_numpy(ordered), torch.from_numpy(places), counts

    def take(self, source: Tensor, index: Tensor) -> Tensor:
        out = self._pool.tensor((len(index), *source.shape[1:]), source.dtype)
        gather_rows(source, index, out)
        return out

    def resolve(self, items: Iterable[Sized]) -> None:
        """Sizes on the CPU are known at once."""

    def from_host(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def to_host(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()
