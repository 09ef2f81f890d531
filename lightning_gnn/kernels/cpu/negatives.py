"""Drawing destinations that a source has no edge to."""

import numpy as np

from lightning_gnn.kernels.cpu.draws import GOLDEN, mix
from lightning_gnn.kernels.cpu.jit import kernel
from lightning_gnn.kernels.cpu.pairs import is_edge

ANY_SIDE = -1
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
def _allowed(
    edges: tuple[np.ndarray, np.ndarray, np.ndarray], src: int, dst: int, loops: bool, side: int
) -> bool:
    if side != ANY_SIDE:
        pair = mix(mix(np.uint64(src) + GOLDEN) + mix(np.uint64(dst) + GOLDEN))
        if np.int64(pair & np.uint64(1)) != side:
            return False
    return (loops or src != dst) and not is_edge(edges[0], edges[1], edges[2], src, dst)


@kernel
def draw_negatives(
    edges: tuple[np.ndarray, np.ndarray, np.ndarray],
    src: np.ndarray,
    keys: np.ndarray,
    count: int,
    totals: np.ndarray,
    loops: bool,
    side: int,
) -> np.ndarray:
    """[sources, count] destinations, as a function of each source and its key; -1 if it has none.

    `edges` is (indptr, indices, kept). A `side` of 0 or 1 allows only that half of all unordered
    pairs. `loops` allows a destination with the source's own id.
    """
    num_dst = len(edges[0]) - 1
    out = np.full((len(src), count), -1, np.int64)
    for i in range(len(src)):
        state, done, misses = keys[i], 0, 0
        while done < count and misses < _TRIES:
            state += GOLDEN
            dst = pick(mix(state), totals, num_dst)
            misses += 1
            if _allowed(edges, src[i], dst, loops, side):
                out[i, done], done, misses = dst, done + 1, 0
        if done == count:
            continue
        # Hardly any node is free, so list those that are.
        free, total = np.empty(num_dst), 0.0
        for dst in range(num_dst):
            if _allowed(edges, src[i], dst, loops, side):
                total += totals[dst] - (totals[dst - 1] if dst else 0) if len(totals) else 1.0
            free[dst] = total
        if total > 0:
            out[i, done:] = pick_many(state, count - done, free, num_dst)
    return out
