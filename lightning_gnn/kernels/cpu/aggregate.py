"""Weighted sums over CSC, and their transpose. No array has a feature row for each edge."""

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.jit import LINE, copy_bytes, inlined, kernel, prefetch_far
from lightning_gnn.kernels.cpu.simd import add_lines, scale_line
from lightning_gnn.kernels.cpu.threads import split

Edges = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # CSC; weights and scale, or empty
_buffers = BufferPool()
_IDENTITY = np.empty(0, np.int64)
_EDGES_AHEAD = 32
_GROUP = 16  # edges whose rows stay in the first cache while each line is summed
_VALUES_PER_THREAD = 1 << 20  # less than this does not repay starting a thread


def sum_sources(
    h: np.ndarray,
    edges: Edges,
    out: np.ndarray,
    threads: int,
    rows: np.ndarray = _IDENTITY,
    with_own: bool = False,
) -> None:
    """`out[d, :width] = scale[d] * sum(weights[e] * h[rows[indices[e]]])` over d's edges.

    `with_own` puts `h[rows[d]]` to the right of each sum; otherwise further columns of `out` are
    left alone.
    """
    indptr, indices, weights, scale = edges

    def starts_of(sources: np.ndarray) -> np.ndarray:
        starts = _buffers.array(len(sources), np.int64)
        _look_up(sources, rows, *h.shape, starts)
        return starts

    def work(start: int, stop: int) -> None:
        part = slice(indptr[start], indptr[stop])
        own = starts_of(np.arange(start, stop if with_own else start, dtype=indices.dtype))
        parts = (indptr[start : stop + 1], starts_of(indices[part]), weights[part])
        _sum_sources(h, *parts, scale[start:stop], own, out[start:stop])

    split(work, len(out), min(threads, len(indices) * h.shape[1] // _VALUES_PER_THREAD))


def spread_to_sources(
    grad: np.ndarray,
    edges: Edges,
    out: np.ndarray,
    threads: int,
) -> None:
    """The gradient of `sum_sources` with respect to `h`.

    Each thread owns a range of sources, so the order of additions depends on no thread count.
    """
    split(
        lambda start, stop: _spread(grad, *edges, out, start, stop),
        len(out),
        min(threads, len(edges[1]) * out.shape[1] // _VALUES_PER_THREAD),
    )


@kernel
def _look_up(
    sources: np.ndarray, rows: np.ndarray, count: int, width: int, out: np.ndarray
) -> None:
    """Where each source's row starts."""
    for i in range(len(sources)):
        if not 0 <= sources[i] < (len(rows) if len(rows) else count):
            raise IndexError("An edge's source is outside the rows that were given.")
        row = rows[np.uint64(sources[i])] if len(rows) else sources[i]
        if not 0 <= row < count:
            raise IndexError("A row id is outside the feature table.")
        out[i] = row * width


@inlined
def _prefetch_row(h: np.ndarray, starts: np.ndarray, i: int) -> None:
    start, width = starts[np.uint64(min(i, len(starts) - 1))], min(h.shape[1], 256)
    for column in range(0, width, LINE // h.itemsize):
        prefetch_far(h, start + column)
    prefetch_far(h, start + width - 1)


@kernel
def _sum_sources(
    h: np.ndarray,
    indptr: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    own: np.ndarray,
    out: np.ndarray,
) -> None:
    width, lanes, one, flat = h.shape[1], LINE // h.itemsize, h.dtype.type(1), h.reshape(-1)
    # A row's last line overlaps the one before it, and so has a place of its own in `total`.
    total, final = np.empty(width + lanes, h.dtype), width - lanes
    by_lines, singly = width * (final >= 0), width * (final < 0)
    for dst in range(len(out)):
        for column in range(len(total)):
            total[column] = 0
        first, stop = indptr[dst] - indptr[0], indptr[dst + 1] - indptr[0]
        while first < stop:
            last = min(first + _GROUP, stop)
            for edge in range(first, last):
                _prefetch_row(h, starts, edge + _EDGES_AHEAD)
                for column in range(singly):
                    weight = weights[edge] if len(weights) else one
                    total[column] += weight * flat[starts[edge] + column]
            for column in range(0, by_lines, lanes):
                if len(weights):
                    add_lines(total, column, h, min(column, final), starts, weights, first, last)
                else:
                    add_lines(total, column, h, min(column, final), starts, None, first, last)
            first = last
        factor, at = scale[dst] if len(scale) else one, dst * out.shape[1]
        for column in range(0, by_lines, lanes):
            scale_line(out, at + min(column, final), total, column, factor)
        for column in range(singly):
            out[dst, column] = factor * total[column]
        if len(own):
            _prefetch_row(h, own, dst + 4)
            copy_bytes(out, at + width, h, own[dst], width * h.itemsize)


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
