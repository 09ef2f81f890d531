"""Grouping node ids by the rank that owns them."""

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.jit import kernel
from lightning_gnn.kernels.cpu.rng import GOLDEN, below, mix


def bucket_by_owner(
    ids: np.ndarray, bounds: np.ndarray, rank: int, size: int, pool: BufferPool, shift: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort ids stably: `rank`'s own first, then the others' by rank.

    Rank r owns [bounds[r], bounds[r + 1]), or, if `bounds` is empty, the ids that hash to it.
    The `shift` lowest bits of an id do not count.
    Returns the sorted ids, each given id's new position (int32), and the count for each rank.
    """
    ordered, places = pool.array(len(ids), np.int64), pool.array(len(ids), np.int32)
    return ordered, places, _bucket(ids, bounds, rank, size, shift, ordered, places)


@kernel
def _bucket(
    ids: np.ndarray,
    bounds: np.ndarray,
    rank: int,
    size: int,
    shift: int,
    out: np.ndarray,
    places: np.ndarray,
) -> np.ndarray:
    counts = np.zeros(size, np.int64)
    for i in range(len(ids)):
        node, owner = ids[i] >> shift, np.int64(0)
        if len(bounds):
            for bound in bounds[1:size]:
                owner += node >= bound
        else:
            owner = below(mix(np.uint64(node) * GOLDEN), size)
        places[i] = owner
        counts[owner] += 1
    cursor, start = np.zeros(size, np.int64), counts[rank]
    for other in range(size):
        if other != rank:
            cursor[other] = start
            start += counts[other]
    for i in range(len(ids)):
        owner = places[i]
        places[i], out[cursor[owner]] = cursor[owner], ids[i]
        cursor[owner] += 1
    return counts
