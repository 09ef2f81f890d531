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
    any_rank: Callable[[bool], bool],
    src: np.ndarray,
    keys: np.ndarray,
    count: int,
    totals: np.ndarray,
    num_dst: int,
) -> np.ndarray:
    """[sources, count] destinations, as a function of each source and its key; -1 if it has none.

    It draws in rounds, as `is_free` may be collective. `any_rank` keeps the ranks in step.
    """
    out = np.full((len(src), count), -1, np.int64)
    progress = np.zeros((len(src), 3), np.int64)
    draws, done, misses = progress.T
    width = count
    while True:
        rows = np.flatnonzero((done < count) & (misses < _TRIES))
        if not any_rank(len(rows) > 0):
            break
        states = keys[rows] + GOLDEN * draws[rows].astype(np.uint64)
        proposed = _propose(states, width, totals, num_dst)
        free = is_free(np.repeat(src[rows], width), proposed.ravel())
        _accept(rows, proposed, free.reshape(proposed.shape), progress, out)
        width = count + 8
    # For the rest hardly any node is free, so list those that are.
    stuck = np.flatnonzero(done < count).tolist()
    while any_rank(bool(stuck)):
        if not stuck:
            nothing = np.empty(0, np.int64)
            is_free(nothing, nothing)  # another rank is waiting in this collective
            continue
        row = stuck.pop()
        free = is_free(np.full(num_dst, src[row]), np.arange(num_dst))
        weights = np.cumsum(free * (np.diff(totals, prepend=0) if len(totals) else 1.0))
        if len(weights) and weights[-1] > 0:
            state = (keys[row : row + 1] + GOLDEN * draws[row : row + 1].astype(np.uint64))[0]
            out[row, done[row] :] = pick_many(state, count - done[row], weights, num_dst)
    return out
