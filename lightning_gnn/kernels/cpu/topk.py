"""Finding the few lowest of some keys, with few branches that cannot be predicted."""

import numpy as np

from lightning_gnn.kernels.cpu.bits import count_bits
from lightning_gnn.kernels.cpu.jit import inlined, pasted

MAX_KEY = np.iinfo(np.int64).max
_FEW = 64  # keys that are faster to compare all with all than to put through a heap


@pasted
def shortlist(
    keys: np.ndarray, count: int, limit: np.int64, wanted: int, places: np.ndarray
) -> int:
    """Move the keys up to `limit` to the front, or all if too few are, and note their `places`.

    Returns how many. `keys` needs 64 entries to spare.
    """
    u, found = np.uint64, 0
    for start in range(0, count, 64):
        marks = np.int64(0)
        for j in range(u(64)):
            marks |= np.int64(keys[u(start) + j] <= limit) << np.int64(j)
        marks &= np.int64(~u(0) >> u(max(start + 64 - count, 0)))
        while marks:
            places[u(found)] = start + count_bits(~marks & (marks - 1))
            found, marks = found + 1, marks & (marks - 1)
    if found < wanted:
        found = count
        for j in range(u(count)):
            places[j] = j
    for j in range(u(found)):
        keys[j] = keys[u(places[j])]
    return found


@pasted
def keep_lowest(
    keys: np.ndarray, found: int, wanted: int, spare: np.ndarray, places: np.ndarray
) -> None:
    """Keep the places of the `wanted` lowest keys, in order. Of equal keys, the first wins."""
    u = np.uint64
    bar, ties = (
        _by_counting(keys, found, wanted) if found <= _FEW else _by_heap(keys, found, wanted, spare)
    )
    won = 0
    for j in range(u(found)):
        places[u(won)], tie = places[j], (keys[j] == bar) & (ties > 0)
        won, ties = won + ((keys[j] < bar) | tie), ties - tie


@pasted
def _by_counting(keys: np.ndarray, count: int, wanted: int) -> tuple[int, int]:
    """The highest key that wins, and how many equal ones win."""
    bar, most = np.int64(0), np.int64(-1)
    for j in range(np.uint64(count)):
        key, lower = keys[j], np.int64(0)
        for k in range(np.uint64(count)):
            lower += keys[k] < key
        better = -np.int64((lower < wanted) & (lower > most))
        bar, most = bar ^ (bar ^ key) & better, most ^ (most ^ lower) & better
    return int(bar), int(wanted - most)


@inlined
def _by_heap(keys: np.ndarray, count: int, wanted: int, heap: np.ndarray) -> tuple[int, int]:
    for j in range(wanted):
        heap[j] = MAX_KEY
    for j in range(count):
        key, at = keys[np.uint64(j)], 0
        if key >= heap[0]:
            continue
        while 2 * at + 1 < wanted:
            child = 2 * at + 1
            child += child + 1 < wanted and heap[child + 1] > heap[child]
            if heap[child] <= key:
                break
            heap[at], at = heap[child], child
        heap[at] = key
    ties = 0
    for j in range(wanted):
        ties += heap[j] == heap[0]
    return heap[0], ties
