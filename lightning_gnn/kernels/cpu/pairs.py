"""Finding pairs of nodes among one relation's edges. Node ids must be in range."""

from typing import Any

import numpy as np

from lightning_gnn.kernels.cpu.bits import has, last_not_above
from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch
from lightning_gnn.kernels.cpu.rng import mix

_AHEAD = 8
_FEW = 1 << 16


@inlined
def count_below(ordered: np.ndarray, start: int, stop: int, value: int) -> int:
    """The first place in [start, stop] whose entry is not below `value`, without branching."""
    span = stop - start
    while span > 1:
        half = span >> 1
        # A shift, since the compiler would turn a comparison into a branch that it cannot predict.
        start += half & ((ordered[np.uint64(start + half - 1)] - value) >> 63)
        span -= half
    return start + (span > 0 and ordered[np.uint64(start)] < value)


@inlined
def is_edge(indptr: np.ndarray, indices: np.ndarray, kept: np.ndarray, src: int, dst: int) -> bool:
    """`kept` is a BitSet's table of the edges that count, or empty for all."""
    stop = np.int64(indptr[dst + 1])
    position = count_below(indices, np.int64(indptr[dst]), stop, src)
    while position < stop and indices[position] == src:
        if has(kept, position):
            return True
        position += 1
    return False


@kernel
def are_edges(
    indptr: np.ndarray, indices: np.ndarray, kept: np.ndarray, src: np.ndarray, dst: np.ndarray
) -> np.ndarray:
    found = np.empty(len(src), np.bool_)
    for i in range(len(src)):
        found[i] = is_edge(indptr, indices, kept, src[i], dst[i])
    return found


@kernel
def pair_ranges(
    indptr: np.ndarray, indices: np.ndarray, src: np.ndarray, dst: np.ndarray
) -> np.ndarray:
    """For each pair, the position of its first edge beside the number of its edges."""
    out, last = np.zeros((len(src), 2), np.int64), len(src) - 1
    firsts, counts = out[:, 0], out[:, 1]
    for i in range(len(src)):
        prefetch(indptr, dst[min(i + 2 * _AHEAD, last)])
        soon = dst[min(i + _AHEAD, last)]
        for quarter in range(1, 4):
            prefetch(indices, indptr[soon] + (indptr[soon + 1] - indptr[soon]) // 4 * quarter)
        stop = np.int64(indptr[dst[i] + 1])
        firsts[i] = count_below(indices, np.int64(indptr[dst[i]]), stop, src[i])
        while firsts[i] + counts[i] < stop and indices[firsts[i] + counts[i]] == src[i]:
            counts[i] += 1
    return out


@kernel
def expand(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of `counts[i]` numbers from `firsts[i]`, joined."""
    out, done = np.empty(counts.sum(), np.int64), 0
    for i in range(len(firsts)):
        for j in range(counts[i]):
            out[done + j] = firsts[i] + j
        done += counts[i]
    return out


@kernel
def destinations(indptr: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each edge's destination."""
    if len(positions) <= _FEW:
        return last_not_above(indptr, positions)
    # So many mostly come in order.
    out, node = np.empty(len(positions), np.int64), 0
    for i in range(len(positions)):
        if not indptr[node] <= positions[i] < indptr[node + 1]:
            node = count_below(indptr, 0, len(indptr), positions[i] + 1) - 1
        out[i] = node
    return out


@kernel
def joined(
    indptr: np.ndarray, indices: np.ndarray, kept: np.ndarray, src: np.ndarray, dst: np.ndarray
) -> np.ndarray:
    """All (i, j) for which an edge leads from `src[i]` to `dst[j]`, as [2, count], with repeats."""
    order = np.argsort(src)
    ordered, rows, columns = src[order], [], []
    for j in range(len(dst)):
        start, stop = np.int64(indptr[dst[j]]), np.int64(indptr[dst[j] + 1])
        if stop - start > len(src):  # search in the longer of the two lists
            for i in range(len(src)):
                if is_edge(indptr, indices, kept, src[i], dst[j]):
                    rows.append(i)
                    columns.append(j)
            continue
        for position in range(start, stop):
            at = count_below(ordered, 0, len(ordered), indices[position])
            while at < len(ordered) and ordered[at] == indices[position] and has(kept, position):
                rows.append(order[at])
                columns.append(j)
                at += 1
    return np.stack((np.array(rows, np.int64), np.array(columns, np.int64)))


@kernel
def pair_hashes(
    indptr: np.ndarray,
    sources: np.ndarray,
    by_src: np.ndarray,
    by_dst: np.ndarray,
    start: int,
) -> tuple[np.ndarray, np.ndarray]:
    """For the edges from `start` that have `sources`: a hash of each pair, from its ends' hashes,
    that is equal for both directions; and a mark on just one of the directions.
    """
    stop = start + len(sources)
    hashes, forward = np.empty(stop - start, np.uint64), np.empty(stop - start, np.bool_)
    node: Any = count_below(indptr, 0, len(indptr), start + 1) - 1
    for i in range(stop - start):  # apart from the arithmetic, so that many reads are in flight
        hashes[i] = by_src[np.uint64(sources[np.uint64(i)])]
    done = 0
    while done < stop - start:
        end, b = min(indptr[node + 1], stop) - start, by_dst[node]
        for i in range(np.uint64(done), np.uint64(end)):
            a = hashes[i]
            hashes[i] = pair = mix(a + b)
            forward[i] = (a == b) | ((a < b) ^ bool(pair & np.uint64(1)))
        node, done = node + 1, end
    return hashes, forward
