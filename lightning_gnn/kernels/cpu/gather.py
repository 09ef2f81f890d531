"""Row gather, for any dtype and row shape."""

import numpy as np
import torch

from lightning_gnn.kernels.cpu.jit import (
    LINE,
    copy_bytes,
    fence,
    inlined,
    kernel,
    prefetch_far,
    stream_line,
)

_BYTES_AHEAD = 8192
_CACHED_BYTES = 1 << 25  # a bigger result has left the cache before anyone reads it


def gather_rows(source: torch.Tensor, index: torch.Tensor, out: torch.Tensor) -> None:
    """`out[:] = source[index]`, on contiguous CPU tensors, on the calling thread alone."""
    if out.numel():
        lined = out.nbytes >= LINE * len(out) and out.data_ptr() % LINE == 0
        gather = _stream if lined and out.nbytes > _CACHED_BYTES else _gather
        gather(as_bytes(source), len(source), index.numpy(), as_bytes(out))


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


@kernel
def _stream(source: np.ndarray, num_rows: int, index: np.ndarray, out: np.ndarray) -> None:
    """Writes whole lines past the cache, which saves reading each before it is overwritten."""
    if index.min() < 0 or index.max() >= num_rows:
        raise IndexError("A row id is outside the feature table.")
    width = len(out) // len(index)
    seam = np.empty(2 * LINE, np.uint8)  # the end of one row, then the start of the next
    for i in range(len(index)):
        _prefetch_row(source, index, i, width)
        start, to = np.int64(index[i]) * width, i * width
        head = -to % LINE
        if head:
            copy_bytes(seam, LINE, source, start, LINE)
            stream_line(out, to + head - LINE, seam, head)
        for offset in range(head, width - LINE + 1, LINE):
            stream_line(out, to + offset, source, start + offset)
        copy_bytes(seam, 0, source, start + width - LINE, LINE)
    fence()
    copy_bytes(out, len(out) - LINE, seam, 0, LINE)
