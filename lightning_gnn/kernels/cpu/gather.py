"""Row gather, for any dtype and row shape."""

import numpy as np
import torch

from lightning_gnn.kernels.cpu.jit import copy_bytes, kernel, prefetch_far

_CACHE_LINE = 64
_BYTES_AHEAD = 4096


def gather_rows(source: torch.Tensor, index: torch.Tensor, out: torch.Tensor) -> None:
    """`out[:] = source[index]`, on contiguous CPU tensors, on the calling thread alone."""
    if out.numel():
        _gather(_as_bytes(source), len(source), index.numpy(), _as_bytes(out))


def _as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy()


@kernel
def _gather(source: np.ndarray, num_rows: int, index: np.ndarray, out: np.ndarray) -> None:
    width, last = len(out) // len(index), len(index) - 1
    rows_ahead = min(max(_BYTES_AHEAD // width, 1), 32)
    span = min(width, 1024)  # the hardware's own prefetcher takes over in longer rows
    for i in range(len(index)):
        ahead = np.int64(index[min(i + rows_ahead, last)]) * width
        for offset in range(0, span, _CACHE_LINE):
            prefetch_far(source, ahead + offset)
        prefetch_far(source, ahead + span - 1)
        row = np.int64(index[i])
        if row < 0 or row >= num_rows:
            raise IndexError("A row id is outside the feature table.")
        copy_bytes(out, i * width, source, row * width, width)
