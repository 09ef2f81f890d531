"""The read interface that every tier of storage has."""

import math
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.cpu.gather import gather_rows

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]
WORKER_NAME = "lightning_gnn-worker"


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

    fork_safe = False  # whether a loader's worker process may read it: a fork inherits no thread

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, torch.device(device)

    def __len__(self) -> int:
        if not hasattr(self, "shape"):
            raise InputError(f"{type(self).__name__} must call `super().__init__(shape, dtype)`.")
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

    def start(self, index: Tensor, allocate: Allocator | None = None) -> Pending:
        """`read`, with its ids and its result checked."""
        ids, name = index.cpu().long(), type(self).__name__
        check_rows(ids, len(self))
        due = (len(ids), *self.shape[1:])
        if not len(ids):
            return Later(lambda: torch.empty(due, dtype=self.dtype, device=self.device))
        if in_worker() and not self.fork_safe:
            raise InputError(
                f"A worker tried to read {name}, whose threads a fork lacks. Ask for the rows "
                "with `Fetch`, read them in `after_fetch`, or set `fork_safe = True` on it."
            )
        answer: Any = self.read(ids)

        def finish() -> Tensor:
            rows = torch.as_tensor(answer.result() if hasattr(answer, "result") else answer)
            if (tuple(rows.shape), rows.dtype) != (due, self.dtype):
                raise InputError(
                    f"{name}.read gave {rows.dtype} of shape {tuple(rows.shape)}, "
                    f"where {self.dtype} of shape {due} is due."
                )
            return rows

        return Later(finish)


Storage = Tensor | FeatureStore


def start_read(storage: Storage, index: Tensor, allocate: Allocator | None = None) -> Pending:
    """Of `storage[index]`. `allocate` gives the memory for rows that are gathered on the host."""
    if isinstance(storage, FeatureStore):
        return storage.start(index, allocate)
    return Later(lambda: _gather(storage, index, allocate))


def in_worker() -> bool:
    return multiprocessing.current_process().name.startswith(WORKER_NAME)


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
