"""Building compressed sparse columns."""

import numpy as np

from lightning_gnn.kernels.cpu.jit import kernel, prefetch

_AHEAD = 16


def index_dtype(largest: int) -> np.dtype:
    """The narrower of int32 and int64 that holds `largest`."""
    return np.dtype(np.int32 if largest < 2**31 else np.int64)


def fill_csc(
    src: np.ndarray,
    dst: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    order: np.ndarray,
    out_degree: np.ndarray,
) -> None:
    """Sort edges by (destination, source, number) into the last four arrays, which may be files.

    `order[p]` is the number of the edge at position p. Endpoints must be in range.
    """
    indptr[:] = 0
    out_degree[:] = 0
    _count(dst, indptr[1:])
    _count(src, out_degree)
    np.cumsum(indptr, out=indptr)
    _scatter(src, dst, indptr[:-1].copy(), indices, order)
    _sort_columns(indptr, indices, order)


@kernel
def _count(ids: np.ndarray, counts: np.ndarray) -> None:
    for node in ids:
        counts[node] += 1


@kernel
def _scatter(
    src: np.ndarray, dst: np.ndarray, cursor: np.ndarray, indices: np.ndarray, order: np.ndarray
) -> None:
    last = len(dst) - 1
    for edge in range(len(dst)):
        prefetch(cursor, dst[min(edge + 2 * _AHEAD, last)])
        soon = cursor[dst[min(edge + _AHEAD, last)]]
        prefetch(indices, soon)
        prefetch(order, soon)
        position = cursor[dst[edge]]
        cursor[dst[edge]] = position + 1
        indices[position], order[position] = src[edge], edge


@kernel
def _sort_columns(indptr: np.ndarray, indices: np.ndarray, order: np.ndarray) -> None:
    for node in range(len(indptr) - 1):
        sources = indices[indptr[node] : indptr[node + 1]]
        numbers = order[indptr[node] : indptr[node + 1]]
        if len(sources) > 128:
            ranks = np.argsort(sources, kind="mergesort")
            moved_sources, moved_numbers = sources[ranks], numbers[ranks]
            for i in range(len(sources)):
                sources[i], numbers[i] = moved_sources[i], moved_numbers[i]
            continue
        for i in range(1, len(sources)):
            source, number, j = sources[i], numbers[i], i
            while j > 0 and sources[j - 1] > source:
                sources[j], numbers[j] = sources[j - 1], numbers[j - 1]
                j -= 1
            sources[j], numbers[j] = source, number
