"""Weighted sums over CSC, and their transpose. No array has a feature row for each edge."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lightning_gnn.kernels.cpu.jit import kernel, prefetch

_EDGES_AHEAD = 12
_VALUES_PER_THREAD = 1 << 23  # less than this does not repay starting a thread


def sum_sources(
    h: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    """`out[d, :width] = scale[d] * sum(weights[e] * h[indices[e]])` over d's edges.

    Empty `weights` or `scale` stand for ones. Further columns of `out` are left alone.
    """
    _split(
        lambda start, stop: _sum_sources(h, indptr, indices, weights, scale, out, start, stop),
        len(out),
        min(threads, len(indices) * h.shape[1] // _VALUES_PER_THREAD),
    )


def spread_to_sources(
    grad: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    """The gradient of `sum_sources` with respect to `h`.

    Each thread owns a range of sources, so the order of additions depends on no thread count.
    """
    _split(
        lambda start, stop: _spread(grad, indptr, indices, weights, scale, out, start, stop),
        len(out),
        min(threads, len(indices) * out.shape[1] // _VALUES_PER_THREAD),
    )


def _split(work: Callable[[int, int], None], size: int, threads: int) -> None:
    if threads < 2:
        work(0, size)
        return
    bounds = [size * i // threads for i in range(threads + 1)]
    with ThreadPoolExecutor(threads - 1) as executor:
        others = executor.map(work, bounds[1:-1], bounds[2:])
        work(0, bounds[1])
        list(others)


@kernel
def _prefetch_row(array: np.ndarray, row: int) -> None:
    width = array.shape[1]
    for column in range(0, min(width, 256), 64 // array.itemsize):
        prefetch(array, row * width + column)
    prefetch(array, row * width + min(width, 256) - 1)


@kernel
def _sum_sources(
    h: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    width, last, one = h.shape[1], len(indices) - 1, h.dtype.type(1)
    total = np.empty(width, h.dtype)
    for dst in range(start, stop):
        total[:] = 0
        for edge in range(indptr[dst], indptr[dst + 1]):
            _prefetch_row(h, np.int64(indices[min(edge + _EDGES_AHEAD, last)]))
            src = indices[edge]
            if src < 0 or src >= len(h):
                raise IndexError("An edge's source is outside the rows that were given.")
            weight = weights[edge] if len(weights) else one
            for column in range(width):
                total[column] += weight * h[np.uint64(src), column]
        factor = scale[dst] if len(scale) else one
        for column in range(width):
            out[np.uint64(dst), column] = factor * total[column]


@kernel
def _spread(
    grad: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    width, one = out.shape[1], out.dtype.type(1)
    # Most sources have one edge, so the first write sets a row and spares clearing it.
    written = np.zeros(stop - start, np.bool_)
    for dst in range(len(indptr) - 1):
        factor = scale[dst] if len(scale) else one
        for edge in range(indptr[dst], indptr[dst + 1]):
            src = indices[edge]
            if src < start or src >= stop:
                continue
            weight = factor * weights[edge] if len(weights) else factor
            if written[src - start]:
                for column in range(width):
                    out[np.uint64(src), column] += weight * grad[np.uint64(dst), column]
            else:
                written[src - start] = True
                for column in range(width):
                    out[np.uint64(src), column] = weight * grad[np.uint64(dst), column]
    for src in range(start, stop):
        if not written[src - start]:
            out[src] = 0
