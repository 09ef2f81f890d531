"""Uniform neighbour sampling over one relation's CSC arrays."""

from typing import NamedTuple

import numpy as np

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.draws import GOLDEN, below, mix
from lightning_gnn.kernels.cpu.jit import kernel, prefetch, prefetch_far

_MAX_EDGES = 2**31 - 1
_NODES_AHEAD = 48
_EDGES_AHEAD = 512


class DrawnArrays(NamedTuple):
    """As `kernels.interface.Drawn`."""

    indptr: np.ndarray
    positions: np.ndarray
    neighbors: np.ndarray
    degrees: np.ndarray


def sample_neighbors(
    indptr: np.ndarray,
    indices: np.ndarray,
    frontier: np.ndarray,
    fanout: int,
    replace: bool,
    key: np.uint64,
    pool: BufferPool,
) -> DrawnArrays:
    """Draw `fanout` in-edges (-1: all) of each frontier node, as a function of `key` and its id."""
    starts, degrees = pool.array(len(frontier), np.int64), pool.array(len(frontier), np.int64)
    offsets = pool.array(len(frontier) + 1, np.int32)
    total, widest = _count(
        indptr, len(indices), frontier, fanout, replace, starts, degrees, offsets
    )
    check_block_edges(total, fanout)
    positions, neighbors = pool.array(total, indptr.dtype), pool.array(total, indices.dtype)
    if total:
        replace = replace and fanout > 0
        taken = np.zeros(widest, np.bool_)
        _draw(
            indices, frontier, starts, degrees, offsets, replace, key, taken, positions, neighbors
        )
    return DrawnArrays(offsets, positions, neighbors, degrees)


def count_drawn(indptr: np.ndarray, frontier: np.ndarray, fanout: int, replace: bool) -> int:
    """The number of edges that `sample_neighbors` would draw."""
    starts, degrees = np.empty((2, len(frontier)), np.int64)
    offsets, num_edges = np.empty(len(frontier) + 1, np.int32), int(indptr[-1])
    return _count(indptr, num_edges, frontier, fanout, replace, starts, degrees, offsets)[0]


def check_block_edges(total: int, fanout: int) -> None:
    if total > _MAX_EDGES:
        raise InputError(
            f"One hop would hold {total:,} edges, and a block holds at most {_MAX_EDGES:,}. "
            f"Lower the batch size or the fan-out ({fanout})."
        )


@kernel
def _count(
    indptr: np.ndarray,
    num_edges: int,
    frontier: np.ndarray,
    fanout: int,
    replace: bool,
    starts: np.ndarray,
    degrees: np.ndarray,
    offsets: np.ndarray,
) -> tuple[int, int]:
    total, widest, last = 0, 0, len(frontier) - 1
    offsets[0] = 0
    for i in range(len(frontier)):
        prefetch(indptr, frontier[min(i + _NODES_AHEAD, last)])
        node = frontier[i]
        if node < 0 or node >= len(indptr) - 1:
            raise IndexError("A node id is outside the graph.")
        start, stop = np.int64(indptr[node]), np.int64(indptr[node + 1])
        degree = int(stop - start)
        if start < 0 or stop > num_edges or degree < 0 or degree >= 2**32:
            raise IndexError("The graph's edge offsets are damaged: `lightning-gnn inspect` it.")
        if fanout < 0:
            total += degree
        elif replace:
            total += fanout if degree else 0
        else:
            total += min(degree, fanout)
        starts[i], degrees[i], offsets[i + 1] = start, degree, total
        widest = max(widest, degree)
    return total, widest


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
) -> None:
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
                prefetch_far(indices, positions[u(first + j)])
        elif count == degree:
            for j in range(count):
                positions[u(first + j)] = start + j
            prefetch_far(indices, start)
            prefetch_far(indices, start + count - 1)
        else:
            # Floyd's method: draw from a growing range, and take its top on a repeat.
            for j in range(count):
                top = degree - count + j
                state += GOLDEN
                choice = below(mix(state), top + 1)
                choice += (top - choice) * taken[u(choice)]
                taken[u(choice)] = True
                positions[u(first + j)] = start + choice
                prefetch_far(indices, start + choice)
            for j in range(count):
                taken[u(positions[u(first + j)] - start)] = False
        # Reads trail the draws, so that memory latency hides behind the hashing.
        while read < stop - _EDGES_AHEAD:
            neighbors[u(read)] = indices[u(positions[u(read)])]
            read += 1
    for edge in range(read, len(positions)):
        neighbors[edge] = indices[positions[edge]]
