"""Uniform neighbour sampling over one relation's CSC arrays."""

import threading
from typing import NamedTuple

import numpy as np

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.bits import last_not_above, rank, select
from lightning_gnn.kernels.cpu.edge_order import read_ahead
from lightning_gnn.kernels.cpu.jit import kernel, prefetch, prefetch_far
from lightning_gnn.kernels.cpu.pairs import count_below
from lightning_gnn.kernels.cpu.rng import GOLDEN, below, mix
from lightning_gnn.kernels.interface import NO_MASK, Draw, EdgeMask

_MAX_EDGES = 2**31 - 1
_NODES_AHEAD = 48
_EDGES_AHEAD = 512
_NONE = np.empty(0, np.int64)


class SampledArrays(NamedTuple):
    """As `kernels.interface.SampledEdges`."""

    indptr: np.ndarray
    positions: np.ndarray
    neighbors: np.ndarray
    degrees: np.ndarray


class Spans(NamedTuple):
    """Where each frontier node's edges are: all that are stored, and those that a mask allows."""

    starts: np.ndarray
    stored: np.ndarray
    ranks: np.ndarray  # of its first edge, among all that pass
    degrees: np.ndarray


class _Marks(threading.local):
    """A boolean for each edge of a node, all false between draws, so that no hub's are cleared."""

    taken = np.zeros(0, np.bool_)

    def reserve(self, degree: int) -> np.ndarray:
        if len(self.taken) < degree:
            self.taken = np.zeros(2 * degree, np.bool_)
        return self.taken


_marks = _Marks()


def sample_neighbors(
    indptr: np.ndarray,
    indices: np.ndarray,
    frontier: np.ndarray,
    draw: Draw,
    pool: BufferPool,
    edge_mask: EdgeMask = NO_MASK,
    streams: np.ndarray | None = None,
) -> SampledArrays:
    """Draw each frontier node's in-edges, as a function of the key and its id.

    With `streams`, each row draws by its entry there in place of its id.
    """
    spans = measure(indptr, len(indices), frontier, edge_mask, pool)
    draw_ids = frontier if streams is None else streams.view(np.int64)
    return draw_uniformly(indices, indptr.dtype, spans, draw_ids, draw, edge_mask, pool)


def draw_uniformly(
    indices: np.ndarray,
    position_dtype: np.dtype,
    spans: Spans,
    streams: np.ndarray,
    draw: Draw,
    edge_mask: EdgeMask,
    pool: BufferPool,
    fanouts: np.ndarray | None = None,
) -> SampledArrays:
    """`fanouts` has one for each row, in place of the draw's."""
    offsets, total = lay_out(spans.degrees, draw.fanout, draw.replace, pool, fanouts)
    positions, neighbors = pool.array(total, position_dtype), pool.array(total, indices.dtype)
    if total:
        taken = _marks.reserve(spans.degrees.max())
        rows = (streams, spans.ranks, spans.degrees, offsets)
        direct = edge_mask.allows_all
        _draw(indices, *rows, draw.replace, draw.key, taken, positions, neighbors, direct)
        if not direct:
            _locate(indices, spans, offsets, edge_mask.kept, _gaps(edge_mask), positions, neighbors)
    return SampledArrays(offsets, positions, neighbors, spans.degrees)


def take_from_spans(
    indices: np.ndarray,
    position_dtype: np.dtype,
    spans: Spans,
    firsts: np.ndarray,
    counts: np.ndarray,
    edge_mask: EdgeMask,
    pool: BufferPool,
) -> SampledArrays:
    """Of the edges that the mask allows, `counts[i]` from row i's `firsts[i]`-th, unchecked."""
    offsets, total = lay_out(counts, -1, False, pool)
    ranks = pool.array(total, position_dtype)
    _count_up(spans.ranks + firsts, offsets, ranks)
    return read_ranks(indices, spans, offsets, ranks, edge_mask, pool)


def read_ranks(
    indices: np.ndarray,
    spans: Spans,
    offsets: np.ndarray,
    ranks: np.ndarray,
    edge_mask: EdgeMask,
    pool: BufferPool,
) -> SampledArrays:
    """The edges at some ranks among those that the mask allows. `ranks` becomes their positions."""
    neighbors = pool.array(len(ranks), indices.dtype)
    if edge_mask.allows_all:
        read_ahead(indices, ranks, neighbors)
    else:
        _locate(indices, spans, offsets, edge_mask.kept, _gaps(edge_mask), ranks, neighbors)
    return SampledArrays(offsets, ranks, neighbors, spans.degrees)


def _gaps(edge_mask: EdgeMask) -> np.ndarray:
    return edge_mask.hidden - np.arange(len(edge_mask.hidden))


def measure(
    indptr: np.ndarray, num_edges: int, frontier: np.ndarray, edge_mask: EdgeMask, pool: BufferPool
) -> Spans:
    starts, sizes = pool.array(len(frontier), np.int64), pool.array(len(frontier), np.int64)
    _measure(indptr, num_edges, frontier, starts, sizes)
    return apply_mask(starts, sizes, edge_mask, pool)


def apply_mask(
    starts: np.ndarray, sizes: np.ndarray, edge_mask: EdgeMask, pool: BufferPool
) -> Spans:
    if edge_mask.allows_all:
        return Spans(starts, sizes, starts, sizes)
    ranks, degrees = pool.array(len(starts), np.int64), pool.array(len(starts), np.int64)
    spans = Spans(starts, sizes, ranks, degrees)
    _narrow(spans, *edge_mask)
    return spans


def lay_out(
    degrees: np.ndarray,
    fanout: int,
    replace: bool,
    pool: BufferPool,
    fanouts: np.ndarray | None = None,
) -> tuple[np.ndarray, int]:
    """Where each node's drawn edges start, and their total."""
    offsets = pool.array(len(degrees) + 1, np.int32)
    total = _lay_out(degrees, fanout, _NONE if fanouts is None else fanouts, replace, offsets)
    check_block_edges(total, fanout)
    return offsets, total


def count_drawn(indptr: np.ndarray, frontier: np.ndarray, draw: Draw, edge_mask: EdgeMask) -> int:
    """The number of edges that `sample_neighbors` would draw."""
    pool = BufferPool()
    spans = measure(indptr, int(indptr[-1]), frontier, edge_mask, pool)
    return lay_out(spans.degrees, draw.fanout, draw.replace, pool)[1]


def check_block_edges(total: int, fanout: int) -> None:
    if total > _MAX_EDGES:
        raise InputError(
            f"One hop would hold {total:,} edges, and a block holds at most {_MAX_EDGES:,}. "
            f"Lower the batch size or the fan-out ({fanout})."
        )


@kernel
def _measure(
    indptr: np.ndarray,
    num_edges: int,
    frontier: np.ndarray,
    starts: np.ndarray,
    degrees: np.ndarray,
) -> None:
    last = len(frontier) - 1
    for i in range(len(frontier)):
        prefetch(indptr, frontier[min(i + _NODES_AHEAD, last)])
        node = frontier[i]
        if node < 0 or node >= len(indptr) - 1:
            raise IndexError("A node id is outside the graph.")
        start, stop = np.int64(indptr[node]), np.int64(indptr[node + 1])
        degree = int(stop - start)
        if start < 0 or stop > num_edges or degree < 0 or degree >= 2**32:
            raise IndexError("The graph's edge offsets are damaged: `lightning-gnn inspect` it.")
        starts[i], degrees[i] = start, degree


@kernel
def _narrow(spans: Spans, kept: np.ndarray, hidden: np.ndarray) -> None:
    last = len(spans.starts) - 1
    for i in range(last + 1):
        soon = min(i + _NODES_AHEAD // 2, last)
        prefetch(kept, spans.starts[soon] >> 5)
        prefetch(kept, (spans.starts[soon] + spans.stored[soon]) >> 5)
        spans.ranks[i] = rank(kept, spans.starts[i])
        spans.degrees[i] = rank(kept, spans.starts[i] + spans.stored[i]) - spans.ranks[i]
    if len(hidden):
        for i, before in enumerate(last_not_above(hidden, spans.ranks)):
            before = after = before + (hidden[before] < spans.ranks[i])
            while after < len(hidden) and hidden[after] < spans.ranks[i] + spans.degrees[i]:
                after += 1
            spans.ranks[i] -= before
            spans.degrees[i] -= after - before


@kernel
def _count_up(firsts: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(firsts)):
        for edge in range(offsets[i], offsets[i + 1]):
            out[np.uint64(edge)] = firsts[i] + edge - offsets[i]


@kernel
def _lay_out(
    degrees: np.ndarray, fanout: int, fanouts: np.ndarray, replace: bool, offsets: np.ndarray
) -> int:
    total = offsets[0] = 0
    for i in range(len(degrees)):
        if len(fanouts):
            fanout = fanouts[i]
        if fanout < 0:
            total += degrees[i]
        elif replace:
            total += fanout if degrees[i] else 0
        else:
            total += min(degrees[i], fanout)
        offsets[i + 1] = total
    return total


@kernel
def _locate(
    indices: np.ndarray,
    spans: Spans,
    offsets: np.ndarray,
    kept: np.ndarray,
    gaps: np.ndarray,
    positions: np.ndarray,
    neighbors: np.ndarray,
) -> None:
    """From ranks among the edges that a mask allows to positions, and their sources.

    `gaps[h]` counts the edges that pass before the h-th hidden one.
    """
    u, last, read = np.uint64, len(spans.starts) - 1, 0
    for i in range(last + 1):
        soon = min(i + 8, last)
        for line in range(min(spans.stored[soon] >> 8, 12) + 2):
            prefetch(kept, (spans.starts[soon] >> 5) + 8 * line)
        start, stop = spans.starts[i], spans.starts[i] + spans.stored[i]
        before = rank(kept, start) - spans.ranks[i]
        after = rank(kept, stop) - spans.ranks[i] - spans.degrees[i]
        edges = range(u(offsets[i]), u(offsets[i + 1]))
        if after > before:
            for edge in edges:
                positions[edge] += count_below(gaps, before, after, positions[edge] + 1) - before
        for edge in edges:
            position = positions[edge] + before
            positions[edge] = select(kept, position, start, stop) if len(kept) else position
        for edge in edges:
            prefetch_far(indices, positions[edge])
        while read < offsets[i + 1] - _EDGES_AHEAD:
            neighbors[u(read)] = indices[u(positions[u(read)])]
            read += 1
    for rest in range(read, len(positions)):
        neighbors[rest] = indices[positions[rest]]


@kernel
def _draw(
    indices: np.ndarray,
    frontier: np.ndarray,
    starts: np.ndarray,
    degrees: np.ndarray,
    offsets: np.ndarray,
    replace: bool,
    key: np.uint64,
    taken: np.ndarray,
    positions: np.ndarray,
    neighbors: np.ndarray,
    direct: bool,
) -> None:
    """Unless `direct`, the positions are ranks for `_locate`, and no source is read."""
    # Unsigned subscripts spare Numba's test for negative ones.
    u = np.uint64
    read = 0
    for i in range(len(frontier)):
        start, degree = starts[i], degrees[i]
        first, stop = np.int64(offsets[i]), np.int64(offsets[i + 1])
        count = stop - first
        state = mix(key + GOLDEN * u(frontier[i]))
        if replace:
            for j in range(count):
                state += GOLDEN
                positions[u(first + j)] = start + below(mix(state), degree)
                prefetch_far(indices, direct * positions[u(first + j)])
        elif count == degree:
            for j in range(count):
                positions[u(first + j)] = start + j
            prefetch_far(indices, direct * start)
            prefetch_far(indices, direct * (start + count - 1))
        else:
            # Floyd's method: draw from a growing range, and take its top on a repeat.
            for j in range(count):
                top = degree - count + j
                state += GOLDEN
                choice = below(mix(state), top + 1)
                choice += (top - choice) * taken[u(choice)]
                taken[u(choice)] = True
                positions[u(first + j)] = start + choice
                prefetch_far(indices, direct * (start + choice))
            for j in range(count):
                taken[u(positions[u(first + j)] - start)] = False
        # Reads trail the draws, so that memory latency hides behind the hashing.
        while direct and read < stop - _EDGES_AHEAD:
            neighbors[u(read)] = indices[u(positions[u(read)])]
            read += 1
    for edge in range(read, direct * len(positions)):
        neighbors[edge] = indices[positions[edge]]
