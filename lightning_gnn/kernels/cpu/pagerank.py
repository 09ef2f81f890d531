"""The bookkeeping of personalised PageRank by pushes, for several seeds at once."""

from collections.abc import Sequence

import numpy as np

from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch
from lightning_gnn.kernels.cpu.rng import GOLDEN

_AHEAD = 16


class PushTable:
    """A row for each (seed, node) pair that mass has reached, in the order of first arrival.

    A row's `residuals` entry is the mass that it has yet to pass on. The first rows are the seeds.
    Node types are given by number, and `counts` has their sizes.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        # A pair's key is its seed times all nodes, plus its node's place among all nodes.
        self._firsts = np.concatenate([[0], np.cumsum(counts)])
        self._size = 0
        self._keys = np.empty(0, np.int64)
        self._slots = np.empty(0, np.int32)  # open addressing from a key to its row, or -1
        self._arrived = np.empty(0)  # all mass that has ever reached a row
        self.residuals = np.empty(0)

    def add(self, node_type: int, seeds: np.ndarray, ids: np.ndarray, mass: np.ndarray) -> None:
        keys = seeds * self._firsts[-1] + (self._firsts[node_type] + ids)
        done = 0
        while done < len(keys):
            if self._size == len(self._keys):
                self._grow()
            table = (self._slots, self._keys, self.residuals, self._arrived)
            done, self._size = _add(*table, self._size, keys, mass, done)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Empty some rows' residuals, and return them."""
        mass = self.residuals[rows]
        self.residuals[rows] = 0
        return mass

    def rows_above(self, threshold: float) -> list[np.ndarray]:
        """For each node type, the rows with a larger residual."""
        return self._by_type(np.flatnonzero(self.residuals[: self._size] > threshold))

    def best_rows(self, count: int) -> list[np.ndarray]:
        """For each node type: of each seed, its own row and those that most mass has reached.

        That mass is proportional to the estimate of PageRank. Of equals, the earlier row wins.
        """
        seeds = self._keys[: self._size] // self._firsts[-1]
        return self._by_type(_best_rows(seeds - seeds.min(), self._arrived, count))

    def pairs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' seeds, and their nodes' ids within their types."""
        seeds, nodes = np.divmod(self._keys[rows], self._firsts[-1])
        return seeds, nodes - self._firsts[self._types(nodes)]

    def _types(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._firsts, nodes, "right") - 1

    def _by_type(self, rows: np.ndarray) -> list[np.ndarray]:
        types = self._types(self._keys[rows] % self._firsts[-1])
        return [rows[types == number] for number in range(len(self._firsts) - 1)]

    def _grow(self) -> None:
        more = max(len(self._keys), 1 << 12)
        self._keys = np.pad(self._keys, (0, more))
        self._arrived = np.pad(self._arrived, (0, more))
        self.residuals = np.pad(self.residuals, (0, more))
        self._slots = np.full(2 * len(self._keys), -1, np.int32)
        _insert_all(self._slots, self._keys, self._size)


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
    known: np.ndarray,
    residuals: np.ndarray,
    arrived: np.ndarray,
    size: int,
    keys: np.ndarray,
    mass: np.ndarray,
    start: int,
) -> tuple[int, int]:
    """Add from `start` until the table is full. Returns where it stopped, and the table's size."""
    for i in range(start, len(keys)):
        prefetch(slots, _home(slots, keys[min(i + _AHEAD, len(keys) - 1)]))
        slot = _slot(slots, known, keys[i])
        if slots[slot] < 0:
            if size == len(known):
                return i, size
            slots[slot], known[size] = size, keys[i]
            size += 1
        residuals[slots[slot]] += mass[i]
        arrived[slots[slot]] += mass[i]
    return len(keys), size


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
