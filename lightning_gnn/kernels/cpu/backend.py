"""The Numba kernels behind the common interface."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.buckets import bucket_by_owner
from lightning_gnn.kernels.cpu.compact import compact
from lightning_gnn.kernels.cpu.gather import gather_rows
from lightning_gnn.kernels.cpu.neighbors import DrawnArrays, sample_neighbors
from lightning_gnn.kernels.cpu.priority_sampling import race_neighbors
from lightning_gnn.kernels.interface import OPEN, Counted, Drawn, Ids, Kernels, Race, Screen, Sized


def counted(arrays: DrawnArrays) -> Counted:
    drawn = Drawn(*map(torch.from_numpy, arrays))
    return Counted(len(drawn.positions), lambda _: drawn)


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
        screen: Screen = OPEN,
    ) -> Counted:
        nodes = frontier.exact.numpy()
        return counted(
            sample_neighbors(indptr, indices, nodes, fanout, replace, key, self._pool, screen)
        )

    def race_neighbors(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        frontier: Ids,
        fanout: int,
        race: Race,
        screen: Screen = OPEN,
    ) -> Counted:
        nodes = frontier.exact.numpy()
        return counted(race_neighbors(indptr, indices, nodes, fanout, race, self._pool, screen))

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
