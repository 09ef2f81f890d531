"""Deduplication and relabelling of node ids, in order of first appearance."""

from collections.abc import Sequence

import numpy as np

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.jit import kernel, prefetch
from lightning_gnn.kernels.cpu.rng import GOLDEN

_INT32_MAX = 2**31 - 1
_AHEAD = 96


def compact(
    parts: Sequence[np.ndarray], num_nodes: int, pool: BufferPool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct ids in `parts` (int64), and each part as int32 positions among them."""
    most = check_batch_nodes(min(sum(len(part) for part in parts), num_nodes))
    unique = pool.array(most, np.int64)
    local = [pool.array(len(part), np.int32) for part in parts]
    bits = max(2 * most, 2).bit_length()
    slots = pool.array(1 << bits, np.int32)
    slots[:] = -1
    count = 0
    for part, out in zip(parts, local):
        count = _insert(part, num_nodes, slots, bits, unique, count, out)
    return unique[:count], local


def check_batch_nodes(most: int) -> int:
    if most >= _INT32_MAX:
        raise InputError(f"A batch would hold up to {most:,} nodes. Lower the batch size.")
    return most


@kernel
def _insert(
    ids: np.ndarray,
    num_nodes: int,
    slots: np.ndarray,
    bits: int,
    unique: np.ndarray,
    count: int,
    out: np.ndarray,
) -> int:
    shift, mask, last = np.uint64(64 - bits), len(slots) - 1, len(ids) - 1
    for i in range(len(ids)):
        prefetch(slots, np.int64((np.uint64(ids[min(i + _AHEAD, last)]) * GOLDEN) >> shift))
        node = ids[i]
        if node < 0 or node >= num_nodes:
            raise IndexError("A node id is outside the graph.")
        slot = np.int64((np.uint64(node) * GOLDEN) >> shift)
        while slots[slot] >= 0 and unique[slots[slot]] != node:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot], unique[count] = count, node
            count += 1
        out[i] = slots[slot]
    return count
