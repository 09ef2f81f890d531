"""Handing a finished batch from a loader thread to the training thread's device."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from lightning_gnn.features.frame import Move
from lightning_gnn.kernels.buffers import BufferPool

T = TypeVar("T", bound="Movable")


class Movable(Protocol):
    def moved(self: T, move: Move) -> T: ...


class Transfer:
    """Leaves batches in host memory. Lightning moves them if the model is elsewhere."""

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory to gather rows into."""
        return self._pool.tensor(shape, dtype)

    def send(self, batch: T) -> Callable[[], T]:
        """Start the transfer, on a loader thread. The training thread calls the result."""
        return lambda: batch


class CudaTransfer(Transfer):
    """Copies from pinned memory on a side stream, while the model runs on its own."""

    def __init__(self, pool: BufferPool, device: torch.device) -> None:
        super().__init__(pool)
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # torch caches pinned blocks, and reuses one only after the copies from it have finished.
        # The current device is per thread: without this, pinning would open a context on GPU 0.
        with torch.cuda.device(self._device):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def send(self, batch: T) -> Callable[[], T]:
        copies: list[Tensor] = []

        def copy(tensor: Tensor) -> Tensor:
            if not tensor.is_pinned():
                tensor = self.allocate(tensor.shape, tensor.dtype).copy_(tensor)
            copies.append(tensor.to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = batch.moved(Move(self._device, copy))
            copied = self._stream.record_event()

        def receive() -> T:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # The copies belong to the side stream, which would otherwise reuse their memory as
            # soon as Python drops them, while the model's kernels are still queued.
            for tensor in copies:
                tensor.record_stream(stream)
            return moved

        return receive


def transfer_to(device: torch.device, pool: BufferPool) -> Transfer:
    return CudaTransfer(pool, device) if device.type == "cuda" else Transfer(pool)
