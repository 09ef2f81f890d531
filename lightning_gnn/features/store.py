"""The read interface that every tier of storage has."""

import math
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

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
    """Rows of one feature, wherever they are kept. It stands in for a tensor in a `Frame`.

    Subclass it, call `super().__init__`, and write `read`. Rows go by the graph's internal ids.

    Args:
        shape: That of the whole feature, with the number of rows first.
        dtype: That of the rows that `read` gives.
        device: Where `read` gives them.

    Attributes:
        fork_safe: Set it to True if a loader's worker process may read the store. A worker is a
            fork, and so inherits no thread.

    Example:
        >>> class Squares(lg.FeatureStore):
        ...     def read(self, ids):
        ...         return ids[:, None].float() ** 2
        >>> extended = graph.with_features({"square": Squares((100, 1), torch.float32)})
        >>> extended.node_features().select([3])["square"]
        tensor([[9.]])
    """

    fork_safe = False

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> None:
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.device = torch.device(device)

    def __len__(self) -> int:
        if not hasattr(self, "shape"):
            raise InputError(f"{type(self).__name__} must call `super().__init__(shape, dtype)`.")
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        """The size of all rows together."""
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def read(self, ids: Tensor) -> Tensor | Pending:
        """Read some rows. It is called from several threads.

        Args:
            ids: int64 row ids on the host, which are in range and may repeat.

        Returns:
            The rows; or, so that reads overlap, an object whose `result()` gives them, such as a
            `concurrent.futures.Future`.
        """

    def start(self, index: Tensor, allocate: Allocator | None = None) -> Pending:
        """Call `read`, with its ids and its result checked."""
        name = type(self).__name__
        ids = index.cpu().long()
        check_rows(ids, len(self))
        shape = (len(ids), *self.shape[1:])
        if not len(ids):
            return Later(lambda: torch.empty(shape, dtype=self.dtype, device=self.device))
        if in_worker() and not self.fork_safe:
            raise InputError(
                f"A worker tried to read {name}, whose threads a fork lacks. Ask for the rows "
                "with `Fetch`, read them in `after_fetch`, or set `fork_safe = True` on it."
            )
        answer = self.read(ids)

        def finish() -> Tensor:
            rows = torch.as_tensor(answer.result() if hasattr(answer, "result") else answer)
            if (tuple(rows.shape), rows.dtype) != (shape, self.dtype):
                raise InputError(
                    f"{name}.read gave {rows.dtype} of shape {tuple(rows.shape)}; "
                    f"expected {self.dtype} of shape {shape}."
                )
            return rows

        return Later(finish)


Storage = Tensor | FeatureStore


def start_read(storage: Storage, index: Tensor, allocate: Allocator | None = None) -> Pending:
    """Start reading `storage[index]`. `allocate` gives the memory for a gather on the host."""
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
