"""The bookkeeping of a segmented LRU cache, a batch of ids at a time.

A new row is on probation, and is protected from its first hit on. Only rows on probation are
evicted, so a scan of rows that are read once leaves the protected ones alone.
"""

from typing import NamedTuple

import numpy as np

from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch
from lightning_gnn.kernels.cpu.rng import below, mix

_PROTECTED_SHARE = 0.8
# The columns of `slots`. The last two slots are the heads of the two circular lists.
_OLDER, _NEWER, _CHAIN, _PROTECTED, _READERS = range(5)
BYTES_PER_SLOT = 5 * 4 + 8 + 2 * 4


class Slru(NamedTuple):
    slots: np.ndarray  # int32 [capacity + 2, 5]
    keys: np.ndarray  # int64: each slot's id, or -1
    buckets: np.ndarray  # int32: the first slot of each chain, or -1
    protected: np.ndarray  # int64: their count, and its limit

    @classmethod
    def empty(cls, capacity: int) -> "Slru":
        slots = np.zeros((capacity + 2, 5), np.int32)
        ring = np.arange(capacity + 1)
        slots[:-1, _OLDER], slots[:-1, _NEWER] = np.roll(ring, 1), np.roll(ring, -1)
        slots[-1, [_OLDER, _NEWER]] = capacity + 1
        counts = np.array([0, int(capacity * _PROTECTED_SHARE)])
        return cls(slots, np.full(capacity, -1), np.full(2 * capacity + 1, -1, np.int32), counts)


@inlined
def _bucket(buckets: np.ndarray, key: int) -> int:
    return below(mix(np.uint64(key)), len(buckets))


@inlined
def _find(cache: Slru, key: int) -> int:
    slot = cache.buckets[_bucket(cache.buckets, key)]
    while slot >= 0 and cache.keys[slot] != key:
        slot = cache.slots[slot, _CHAIN]
    return slot


@inlined
def _renew(cache: Slru, slot: int, protected: int) -> None:
    """Make a slot the newest of a list."""
    slots, head = cache.slots, len(cache.keys) + protected
    slots[slots[slot, _OLDER], _NEWER] = slots[slot, _NEWER]
    slots[slots[slot, _NEWER], _OLDER] = slots[slot, _OLDER]
    slots[slot, _OLDER], slots[slot, _NEWER] = slots[head, _OLDER], head
    slots[slots[head, _OLDER], _NEWER] = slot
    slots[head, _OLDER] = slot
    cache.protected[0] += protected - slots[slot, _PROTECTED]
    slots[slot, _PROTECTED] = protected


@kernel
def look_up(cache: Slru, ids: np.ndarray) -> np.ndarray:
    """Each id's slot, or -1. A slot that was found is not reused until it is `release`d."""
    found = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        prefetch(cache.buckets, _bucket(cache.buckets, ids[min(i + 16, len(ids) - 1)]))
        found[i] = _find(cache, ids[i])
    for slot in found:
        if slot >= 0:
            cache.slots[slot, _READERS] += 1
            _renew(cache, slot, 1)
    while cache.protected[0] > cache.protected[1]:
        _renew(cache, cache.slots[len(cache.keys) + 1, _NEWER], 0)
    return found


@kernel
def release(cache: Slru, slots: np.ndarray) -> None:
    for slot in slots:
        cache.slots[slot, _READERS] -= 1


@kernel
def admit(cache: Slru, ids: np.ndarray) -> np.ndarray:
    """A slot for each id's row, or -1 if it has one or there is no room: no id evicts another."""
    slots, capacity = cache.slots, len(cache.keys)
    given, room = np.full(len(ids), -1, np.int64), capacity - cache.protected[0]
    for i in range(len(ids)):
        if _find(cache, ids[i]) >= 0:
            continue
        while room and given[i] < 0:
            slot, room = slots[capacity, _NEWER], room - 1
            _renew(cache, slot, 0)
            given[i] = -1 if slots[slot, _READERS] else slot
        if given[i] < 0:
            break
        slot = given[i]
        if cache.keys[slot] >= 0:
            _unchain(cache, slot)
        bucket, cache.keys[slot] = _bucket(cache.buckets, ids[i]), ids[i]
        slots[slot, _CHAIN], cache.buckets[bucket] = cache.buckets[bucket], slot
    return given


@inlined
def _unchain(cache: Slru, slot: int) -> None:
    bucket = _bucket(cache.buckets, cache.keys[slot])
    before = cache.buckets[bucket]
    if before == slot:
        cache.buckets[bucket] = cache.slots[slot, _CHAIN]
        return
    while cache.slots[before, _CHAIN] != slot:
        before = cache.slots[before, _CHAIN]
    cache.slots[before, _CHAIN] = cache.slots[slot, _CHAIN]
