"""The bookkeeping of personalised PageRank by pushes, for several seeds at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch
from lightning_gnn.kernels.cpu.rng import GOLDEN

_AHEAD = 16


class PushRows(NamedTuple):
    """A row for each (seed, node) pair that mass has reached, in the order of first arrival."""

    keys: np.ndarray  # the seed's number times all nodes, plus the node's place among all nodes
    seeds: np.ndarray
    types: np.ndarray
    ids: np.ndarray  # within the type
    residuals: np.ndarray  # the mass that it has yet to pass on
    arrived: np.ndarray  # all mass that has ever reached it
    degrees: np.ndarray  # float64; 1, which is a lower bound, until the caller has looked it up


class PushTable:
    """Holds `rows`, of which the first are the seeds. Node types are given by number, and `counts`
    has their sizes.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        self._firsts = np.concatenate([[0], np.cumsum(counts)])
        self._size = 0
        self._slots = np.empty(0, np.int32)  # open addressing from a key to its row, or -1
        integers, floats = np.empty(0, np.int64), np.empty(0)
        self.rows = PushRows(integers, integers, integers, integers, floats, floats, floats)

    def add(self, node_type: int, seeds: np.ndarray, ids: np.ndarray, mass: np.ndarray) -> None:
        keys = seeds * self._firsts[-1] + (self._firsts[node_type] + ids)
        done = 0
        while done < len(keys):
            if self._size == len(self.rows.keys):
                self._grow()
            arrivals = (keys, seeds, node_type, ids, mass)
            done, self._size = _add(self._slots, self.rows, self._size, *arrivals, done)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Empty some rows' residuals, and return them."""
        mass = self.rows.residuals[rows]
        self.rows.residuals[rows] = 0
        return mass

    def rows_above(self, threshold: float) -> list[np.ndarray]:
        """For each node type, the rows whose residual exceeds `threshold` for each edge."""
        return self._by_type(_rows_above(self.rows, self._size, threshold))

    def best_rows(self, count: int) -> list[np.ndarray]:
        """For each node type: of each seed, its own row and those that most mass has reached.

        That mass is proportional to the estimate of PageRank. Of equals, the earlier row wins.
        """
        seeds = self.rows.seeds[: self._size]
        return self._by_type(_best_rows(seeds - seeds.min(), self.rows.arrived, count))

    def _by_type(self, rows: np.ndarray) -> list[np.ndarray]:
        types = self.rows.types[rows]
        return [rows[types == number] for number in range(len(self._firsts) - 1)]

    def _grow(self) -> None:
        capacity = max(4 * self._size, 1 << 12)
        larger = PushRows(*(np.empty(capacity, column.dtype) for column in self.rows))
        for new, old in zip(larger, self.rows):
            new[: self._size] = old
        self.rows = larger
        self._slots = np.full(2 * capacity, -1, np.int32)
        _insert_all(self._slots, larger.keys, self._size)


@inlined
def _home(slots: np.ndarray, key: int) -> np.int64:
    return np.int64((np.uint64(key) * GOLDEN) >> np.uint64(32)) & (len(slots) - 1)


@inlined
def _slot(slots: np.ndarray, known: np.ndarray, key: int) -> np.int64:
    """Where the key is, or the empty slot where it would go."""
    slot = _home(slots, key)
    while slots[slot] >= 0 and known[slots[slot]] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _insert_all(slots: np.ndarray, known: np.ndarray, size: int) -> None:
    for row in range(size):
        prefetch(slots, _home(slots, known[min(row + _AHEAD, size - 1)]))
        slots[_slot(slots, known, known[row])] = row


@kernel
def _add(
    slots: np.ndarray,
    rows: PushRows,
    size: int,
    keys: np.ndarray,
    seeds: np.ndarray,
    node_type: int,
    ids: np.ndarray,
    mass: np.ndarray,
    start: int,
) -> tuple[int, int]:
    """Add from `start` until the table is full. Returns where it stopped, and the table's size."""
    for i in range(start, len(keys)):
        prefetch(slots, _home(slots, keys[min(i + _AHEAD, len(keys) - 1)]))
        slot = _slot(slots, rows.keys, keys[i])
        if slots[slot] < 0:
            if size == len(rows.keys):
                return i, size
            slots[slot] = size
            rows.keys[size] = keys[i]
            rows.seeds[size] = seeds[i]
            rows.types[size] = node_type
            rows.ids[size] = ids[i]
            rows.residuals[size] = 0
            rows.arrived[size] = 0
            rows.degrees[size] = 1
            size += 1
        rows.residuals[slots[slot]] += mass[i]
        rows.arrived[slots[slot]] += mass[i]
    return len(keys), size


@kernel
def _rows_above(rows: PushRows, size: int, threshold: float) -> np.ndarray:
    found, count = np.empty(size + 1, np.int64), 0
    for row in range(size):
        found[count] = row
        count += rows.residuals[row] > threshold * rows.degrees[row]  # a branch would mispredict
    return found[:count]


@kernel
def _best_rows(seeds: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """`seeds` are numbered from 0. Each seed's first row is its own, and is always kept."""
    num_seeds = seeds.max() + 1
    # Each seed's best rows so far, in descending order behind its own.
    best = np.empty((num_seeds, min(count, np.bincount(seeds).max())), np.int64)
    sizes = np.zeros(num_seeds, np.int64)
    for row in range(len(seeds)):
        seed = seeds[row]
        place = sizes[seed]
        sizes[seed] = min(place + 1, best.shape[1])
        while place > 1 and scores[best[seed, place - 1]] < scores[row]:
            if place < best.shape[1]:
                best[seed, place] = best[seed, place - 1]
            place -= 1
        if place < best.shape[1]:
            best[seed, place] = row
    rows = np.empty(sizes.sum(), np.int64)
    done = 0
    for seed in range(num_seeds):
        for place in range(sizes[seed]):
            rows[done] = best[seed, place]
            done += 1
    return rows
