"""Row gather, for any dtype and row shape."""

import numpy as np
import torch

from lightning_gnn.kernels.cpu.jit import LINE, copy_bytes, inlined, kernel, prefetch_far

_BYTES_AHEAD = 8192


def gather_rows(source: torch.Tensor, index: torch.Tensor, out: torch.Tensor) -> None:
    """`out[:] = source[index]`, on contiguous CPU tensors, on the calling thread alone."""
    if out.numel():
        _gather(as_bytes(source), len(source), index.numpy(), as_bytes(out))


def copy_rows(
    source: torch.Tensor, rows: np.ndarray, out: torch.Tensor, places: np.ndarray
) -> None:
    """`out[places] = source[rows]`, for indices that are known to be in range."""
    if len(rows) and out.numel():
        _copy(as_bytes(source), rows, as_bytes(out), places, out.nbytes // len(out))


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy()


@inlined
def _prefetch_row(source: np.ndarray, index: np.ndarray, i: int, width: int) -> None:
    rows_ahead = min(max(_BYTES_AHEAD // width, 1), 32)
    span = min(width, 1024)  # the hardware's own prefetcher takes over in longer rows
    ahead = np.int64(index[min(i + rows_ahead, len(index) - 1)]) * width
    for offset in range(0, span, LINE):
        prefetch_far(source, ahead + offset)
    prefetch_far(source, ahead + span - 1)


@kernel
def _copy(
    source: np.ndarray, rows: np.ndarray, out: np.ndarray, places: np.ndarray, width: int
) -> None:
    for i in range(len(rows)):
        _prefetch_row(source, rows, i, width)
        copy_bytes(out, places[i] * width, source, rows[i] * width, width)


@kernel
def _gather(source: np.ndarray, num_rows: int, index: np.ndarray, out: np.ndarray) -> None:
    width = len(out) // len(index)
    for i in range(len(index)):
        _prefetch_row(source, index, i, width)
        row = np.int64(index[i])
        if row < 0 or row >= num_rows:
            raise IndexError("A row id is outside the feature table.")
        copy_bytes(out, i * width, source, row * width, width)
