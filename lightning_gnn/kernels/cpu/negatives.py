"""Drawing destinations that a source has no edge to."""

from collections.abc import Callable

import numpy as np

from lightning_gnn.kernels.cpu.jit import kernel
from lightning_gnn.kernels.cpu.rng import GOLDEN, mix, mix_all

_TRIES = 64


@kernel
def pick(bits: np.uint64, totals: np.ndarray, count: int) -> int:
    """One of `count` items: by the running `totals` of their weights, or uniformly without."""
    share = (bits >> np.uint64(11)) / 2.0**53
    if not len(totals):
        return int(share * count)
    return min(int(np.searchsorted(totals, share * totals[-1], side="right")), count - 1)


@kernel
def pick_many(key: np.uint64, size: int, totals: np.ndarray, count: int) -> np.ndarray:
    out = np.empty(size, np.int64)
    for i in range(size):
        out[i] = pick(mix(key + GOLDEN * np.uint64(i + 1)), totals, count)
    return out


@kernel
def _propose(states: np.ndarray, width: int, totals: np.ndarray, count: int) -> np.ndarray:
    out = np.empty((len(states), width), np.int64)
    for i in range(len(states)):
        for j in range(width):
            out[i, j] = pick(mix(states[i] + GOLDEN * np.uint64(j + 1)), totals, count)
    return out


@kernel
def _accept(
    rows: np.ndarray, proposed: np.ndarray, free: np.ndarray, progress: np.ndarray, out: np.ndarray
) -> None:
    """`progress` has each row's draws, the destinations that it has, and its misses in a row."""
    for i in range(len(rows)):
        draws, done, misses = progress[rows[i]]
        for j in range(proposed.shape[1]):
            if done < out.shape[1] and misses < _TRIES:
                draws, misses = draws + 1, misses + 1
                if free[i, j]:
                    out[rows[i], done], done, misses = proposed[i, j], done + 1, 0
        progress[rows[i], 0], progress[rows[i], 1], progress[rows[i], 2] = draws, done, misses


def sides(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """0 or 1 for each unordered pair."""
    ends = [mix_all(ids.view(np.uint64) + GOLDEN) for ids in (src, dst)]
    return mix_all(ends[0] + ends[1]) & np.uint64(1)


def draw_negatives(
    is_free: Callable[[np.ndarray, np.ndarray], np.ndarray],
    anyone: Callable[[bool], bool],
    src: np.ndarray,
    keys: np.ndarray,
    count: int,
    totals: np.ndarray,
    num_dst: int,
) -> np.ndarray:
    """[sources, count] destinations, as a function of each source and its key; -1 if it has none.

    It draws in rounds, as `is_free` may have to ask other machines. `anyone` keeps those in step.
    """
    out, progress = np.full((len(src), count), -1, np.int64), np.zeros((len(src), 3), np.int64)
    draws, done, misses = progress.T
    width = count
    while anyone(len(rows := np.flatnonzero((done < count) & (misses < _TRIES))) > 0):
        proposed = _propose(
            keys[rows] + GOLDEN * draws[rows].astype(np.uint64), width, totals, num_dst
        )
        free = is_free(np.repeat(src[rows], width), proposed.ravel())
        _accept(rows, proposed, free.reshape(proposed.shape), progress, out)
        width = count + 8
    # For the rest hardly any node is free, so list those that are.
    stuck = np.flatnonzero(done < count).tolist()
    while anyone(bool(stuck)):
        every = np.arange(num_dst if stuck else 0)
        row = stuck.pop() if stuck else None
        free = is_free(np.full(len(every), 0 if row is None else src[row]), every)
        if row is None:
            continue
        weights = np.cumsum(free * (np.diff(totals, prepend=0) if len(totals) else 1.0))
        if len(weights) and weights[-1] > 0:
            state = (keys[row : row + 1] + GOLDEN * draws[row : row + 1].astype(np.uint64))[0]
            out[row, done[row] :] = pick_many(state, count - done[row], weights, num_dst)
    return out
