"""Putting off the outermost hop's deduplication, which a layer that reads by edge never needs."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.kernels.cpu.backend import CpuKernels
from lightning_gnn.kernels.cpu.compact import check_batch_nodes
from lightning_gnn.kernels.interface import Ids

T = TypeVar("T")


class Deferred(Generic[T]):
    """A value that is made when first asked for, or when it is pickled."""

    def __init__(self, make: Callable[[], T] | None, made: T | None = None) -> None:
        self._make = make
        self.made = made

    def get(self) -> T:
        make = self._make
        if self.made is None and make is not None:
            self.made, self._make = make(), None
        assert self.made is not None
        return self.made

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (None, self.get())


class RepeatingKernels(CpuKernels):
    """Gives every edge a source row of its own."""

    def extend(
        self, known: Tensor, parts: Sequence[Tensor], num_nodes: int
    ) -> tuple[Ids, list[Tensor]]:
        arrays = [known.numpy(), *(part.numpy() for part in parts)]
        sizes = [len(array) for array in arrays]
        ids = self._pool.array(check_batch_nodes(sum(sizes)), np.int64)
        np.concatenate(arrays, out=ids)
        positions = np.arange(len(ids), dtype=np.int32)
        return Ids.of(torch.from_numpy(ids)), list(torch.from_numpy(positions).split(sizes))[1:]
