"""Deduplication and relabelling of node ids, in order of first appearance."""

import threading
from collections.abc import Sequence

import numpy as np

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.jit import kernel, prefetch
from lightning_gnn.kernels.cpu.rng import GOLDEN

# A table with a slot per node is fastest, but each thread needs its own: at most 64 MB.
DENSE_LIMIT = 1 << 24
_INT32_MAX = 2**31 - 1
_AHEAD = 96


class _DenseTable(threading.local):
    """Slot v holds `base` plus v's local id. Raising `base` empties the table at no cost."""

    slots = np.zeros(0, np.int32)
    base = 1

    def reserve(self, num_nodes: int, count: int) -> tuple[np.ndarray, int]:
        if len(self.slots) < num_nodes or self.base + count > _INT32_MAX:
            self.slots = BufferPool().array(max(num_nodes, len(self.slots)), np.int32)
            self.slots[:] = 0
            self.base = 1
        self.base += count
        return self.slots[:num_nodes], self.base - count


_table = _DenseTable()


def compact(
    parts: Sequence[np.ndarray], num_nodes: int, pool: BufferPool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct ids in `parts` (int64), and each part as int32 positions among them."""
    most = check_batch_nodes(min(sum(len(part) for part in parts), num_nodes))
    unique = pool.array(most + 1, np.int64)  # the branch-free loop writes one past the end
    local = [pool.array(len(part), np.int32) for part in parts]
    count = 0
    if num_nodes <= DENSE_LIMIT:
        slots, base = _table.reserve(num_nodes, most)
        for part, out in zip(parts, local):
            count = _insert_dense(part, slots, base, unique, count, out)
    else:
        bits = max(2 * most, 2).bit_length()
        slots = pool.array(1 << bits, np.int32)
        slots[:] = -1
        for part, out in zip(parts, local):
            count = _insert_hashed(part, num_nodes, slots, bits, unique, count, out)
    return unique[:count], local


def check_batch_nodes(most: int) -> int:
    if most >= _INT32_MAX:
        raise InputError(f"A batch would hold up to {most:,} nodes. Lower the batch size.")
    return most


@kernel
def _insert_dense(
    ids: np.ndarray, slots: np.ndarray, base: int, unique: np.ndarray, count: int, out: np.ndarray
) -> int:
    last = len(ids) - 1
    if 8 * len(ids) > len(slots):
        # Most of the table will be touched, and streaming it in is cheaper than missing at random.
        for slot in range(0, len(slots), 16):
            prefetch(slots, slot)
    for i in range(len(ids)):
        prefetch(slots, ids[np.uint64(min(i + _AHEAD, last))])
        node = np.uint64(np.int64(ids[i]))
        if node >= np.uint64(len(slots)):
            raise IndexError("A node id is outside the graph.")
        seen = slots[node] - base
        # Arithmetic, not a branch: whether a node is new cannot be predicted.
        new = seen >> 63
        position = (count & new) | (seen & ~new)
        slots[node] = position + base
        unique[np.uint64(count)] = node
        out[i] = position
        count -= new
    return count


@kernel
def _insert_hashed(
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
