"""Each node's edges in the order of their times or weights.

A slot is a place in that order. A node has the same range of slots as of positions in the CSC.
The arrays by slot that are made here begin at the first node's first slot, `indptr[0]`.
"""

import numpy as np

from lightning_gnn.kernels.cpu.bits import has
from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch, prefetch_far

_RUN = 16  # edges that are sorted by insertion, before merging
_LANES = 32  # searches that take each step together, so that their cache misses overlap
_AHEAD = 32


@kernel
def sort_edges(
    indptr: np.ndarray, keys: np.ndarray, positions: np.ndarray, spare: np.ndarray
) -> None:
    """Sort each node's int64 `keys` in place, and write each one's position.

    Of equal keys the first edge comes last, and so counts as the latest. `spare` is int64
    [2, the largest degree].
    """
    for node in range(len(indptr) - 1):
        start, stop = indptr[node] - indptr[0], indptr[node + 1] - indptr[0]
        own_keys, own_positions, degree = keys[start:stop], positions[start:stop], stop - start
        for i in range(degree):
            key, place = own_keys[i], i
            while place % _RUN and own_keys[place - 1] >= key:
                own_keys[place] = own_keys[place - 1]
                own_positions[place] = own_positions[place - 1]
                place -= 1
            own_keys[place], own_positions[place] = key, indptr[node] + i
        width = _RUN
        while width < degree:
            for first in range(0, degree - width, 2 * width):
                last = min(first + 2 * width, degree)
                _merge(own_keys, own_positions, first, first + width, last, spare)
            width *= 2


@inlined
def _merge(
    keys: np.ndarray, positions: np.ndarray, first: int, middle: int, last: int, spare: np.ndarray
) -> None:
    u = np.uint64
    for i in range(u(first), u(last)):
        spare[0, i], spare[1, i] = keys[i], positions[i]
    left, right, out = first, middle, first
    while left < middle and right < last:
        is_right = int(spare[0, u(right)] <= spare[0, u(left)])
        taken = u(left + ((right - left) & -is_right))
        keys[u(out)], positions[u(out)] = spare[0, taken], spare[1, taken]
        left, right, out = left + 1 - is_right, right + is_right, out + 1
    for i in range(middle - left):  # what remains of the right part is in its place
        keys[out + i], positions[out + i] = spare[0, left + i], spare[1, left + i]


@kernel
def running_sums(
    indptr: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    first_position: int,
    kept: np.ndarray,
    sums: np.ndarray,
) -> None:
    """By slot, the float64 weight of a node's `kept` edges up to that one.

    `weights` goes by position, from `first_position`. `kept` is a BitSet's table of positions.
    """
    for node in range(len(indptr) - 1):
        total = 0.0
        for slot in range(indptr[node] - indptr[0], indptr[node + 1] - indptr[0]):
            if has(kept, positions[slot]):
                total += weights[positions[slot] - first_position]
            sums[slot] = total


@kernel
def mark_slots(
    positions: np.ndarray, first: int, kept: np.ndarray, weights: np.ndarray, words: np.ndarray
) -> None:
    """Set the bits of the slots from `first` whose edges are kept, and not of weight 0."""
    for i in range(len(positions)):
        is_kept = has(kept, positions[i]) and (not len(weights) or weights[positions[i]] > 0)
        words[(first + i) >> 6] |= np.int64(is_kept) << ((first + i) & 63)


@kernel
def count_below_each(
    keys: np.ndarray, starts: np.ndarray, sizes: np.ndarray, limits: np.ndarray, out: np.ndarray
) -> None:
    """How many of the `sizes[i]` ascending keys from `starts[i]` are below `limits[i]`."""
    u = np.uint64
    lows, spans = np.empty(_LANES, np.int64), np.empty(_LANES, np.int64)
    for first in range(0, len(starts), _LANES):
        lanes = min(_LANES, len(starts) - first)
        widest = 0
        for lane in range(lanes):
            lows[lane], spans[lane] = starts[first + lane], sizes[first + lane]
            prefetch(keys, lows[lane] + (spans[lane] >> 1))
            widest = max(widest, spans[lane])
        while widest > 1:
            for lane in range(u(lanes)):
                half = spans[lane] >> 1
                if half:
                    is_below = keys[u(lows[lane] + half)] < limits[u(first) + lane]
                    lows[lane] += half & -np.int64(is_below)
                    spans[lane] -= half
                    prefetch(keys, lows[lane] + (spans[lane] >> 1))
            widest -= widest >> 1
        for lane in range(lanes):
            is_below = spans[lane] > 0 and keys[lows[lane]] < limits[first + lane]
            out[first + lane] = lows[lane] - starts[first + lane] + is_below


@kernel
def read_ahead(values: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """`out[:] = values[places]`, with many reads in flight."""
    last = len(places) - 1
    for i in range(len(places)):
        prefetch_far(values, places[np.uint64(min(i + _AHEAD, last))])
        place = np.uint64(np.int64(places[i]))
        if place >= np.uint64(len(values)):
            raise IndexError("The graph's edges are damaged: `lightning-gnn inspect` it.")
        out[i] = values[place]
