"""The read interface that every tier of storage has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.cpu.gather import gather_rows

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]


class Pending(Protocol):
    """Rows on their way, such as a `concurrent.futures.Future`."""

    def result(self) -> Tensor: ...


@dataclass(frozen=True)
class Later:
    """A read whose last step runs on the thread that asks for its result."""

    finish: Callable[[], Tensor]

    def result(self) -> Tensor:
        return self.finish()


class FeatureStore(ABC):
    """Rows of one feature, wherever they are kept. It stands in for a tensor in a `Frame`."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, torch.device(device)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def read(self, ids: Tensor) -> Tensor | Pending:
        """The rows of int64 `ids`, which are on the host, in range, and may repeat.

        Return at once with something whose `result()` gives them, so that reads overlap; or just
        return them. It is called from several threads.
        """

    def start(self, index: Tensor) -> Pending:
        """`read`, with its ids and its result checked."""
        ids = index.cpu().long()
        check_rows(ids, len(self))
        answer, due = self.read(ids), (len(ids), *self.shape[1:])

        def finish() -> Tensor:
            rows = answer if isinstance(answer, Tensor) else answer.result()
            if (tuple(rows.shape), rows.dtype) != (due, self.dtype):
                raise InputError(
                    f"{type(self).__name__}.read gave {rows.dtype} of shape {tuple(rows.shape)}, "
                    f"where {self.dtype} of shape {due} is due."
                )
            return rows

        return Later(finish)


Storage = Tensor | FeatureStore


def start_read(storage: Storage, index: Tensor, allocate: Allocator | None = None) -> Pending:
    """Of `storage[index]`. `allocate` gives the memory for rows that are gathered on the host."""
    if isinstance(storage, FeatureStore):
        return storage.start(index)
    return Later(lambda: _gather(storage, index, allocate))


def check_rows(ids: Tensor, count: int) -> None:
    values = ids.numpy() if ids.is_cpu else ids  # NumPy starts no threads
    if len(ids) and not ids.is_meta and (values.min() < 0 or values.max() >= count):
        bad = int(ids[(ids < 0) | (ids >= count)][0])
        raise InputError(f"The row {bad} is out of range: there are {count:,} rows, from 0.")


def _gather(storage: Tensor, index: Tensor, allocate: Allocator | None) -> Tensor:
    index = index.to(storage.device)
    if not storage.is_cpu or storage.requires_grad or not storage.is_contiguous():
        return storage[index]
    shape = (len(index), *storage.shape[1:])
    out = allocate(shape, storage.dtype) if allocate else storage.new_empty(shape)
    gather_rows(storage, index.contiguous(), out)
    return out
