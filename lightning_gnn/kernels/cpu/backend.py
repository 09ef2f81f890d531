"""The Numba kernels behind the common interface."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.buckets import bucket_by_owner
from lightning_gnn.kernels.cpu.compact import compact
from lightning_gnn.kernels.cpu.gather import gather_rows
from lightning_gnn.kernels.cpu.neighbors import SampledArrays, sample_neighbors
from lightning_gnn.kernels.cpu.priority_sampling import sample_by_priority
from lightning_gnn.kernels.interface import (
    NO_MASK,
    EdgeMask,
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
        fanout: int,
        replace: bool,
        key: np.uint64,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        nodes = frontier.exact.numpy()
        return as_pending(
            sample_neighbors(indptr, indices, nodes, fanout, replace, key, self._pool, edge_mask)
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

    def compact(self, parts: Sequence[Tensor], num_nodes: int) -> tuple[Ids, list[Tensor]]:
        unique, local = compact([part.numpy() for part in parts], num_nodes, self._pool)
        return Ids.of(torch.from_numpy(unique)), [torch.from_numpy(part) for part in local]

    def bucket(
        self, ids: Tensor, bounds: np.ndarray, rank: int, size: int
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        ordered, places, counts = bucket_by_owner(ids.numpy(), bounds, rank, size, self._pool)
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
