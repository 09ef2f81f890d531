"""A cache in host memory, over any store."""

import os
import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError, parse_bytes
from lightning_gnn.features.store import (
    FeatureStore,
    Later,
    Pending,
    Storage,
    in_worker,
    start_read,
)
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu import slru
from lightning_gnn.kernels.cpu.gather import copy_rows

_MAX_SLOTS = 2**30
_caches: "weakref.WeakSet[CachedStore]" = weakref.WeakSet()


class CachedStore(FeatureStore):
    """Keeps the rows of `source` that are read again and again. A scan does not displace them.

    Args:
        source: A store or a tensor.
        cache_bytes: For the rows and their index of 36 bytes each, as a number or like "4GB".

    Attributes:
        capacity: The number of rows that fit.
        hits: The rows that have come from the cache so far.
        misses: The rows that have come from `source` so far.

    Example:
        >>> store = lg.CachedStore(torch.randn(100, 8), "1MB")
        >>> for _ in range(2):
        ...     rows = store.read(torch.tensor([3, 7])).result()
        >>> store.hits, store.misses
        (2, 2)
    """

    fork_safe = True

    def __init__(self, source: Storage, cache_bytes: int | str) -> None:
        if not isinstance(source, Storage) or source.device.type != "cpu":
            raise InputError(
                f"CachedStore takes a store or tensor on the host, not {source!r:.80}."
            )
        super().__init__(source.shape, source.dtype)
        self.source = source
        self.cache_bytes = parse_bytes("cache_bytes", cache_bytes)
        slot_bytes = self.nbytes // max(len(self), 1) + slru.BYTES_PER_SLOT
        self.capacity = min(self.cache_bytes // slot_bytes, len(self), _MAX_SLOTS)
        with torch.inference_mode(False):
            self._rows = BufferPool().tensor((self.capacity, *self.shape[1:]), self.dtype)
        self._reset()
        _caches.add(self)

    def _reset(self) -> None:
        self.hits = self.misses = 0
        self._pool = BufferPool()
        self._lock = threading.Lock()
        self._index: slru.Slru | None = None  # made at the first read

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedStore, (self.source, self.cache_bytes)

    def read(self, ids: Tensor) -> Pending:
        """Start reading rows, from the cache where it has them.

        Args:
            ids: int64 row ids on the host, which are in range and may repeat.

        Returns:
            An object whose `result()` gives the rows.
        """
        if in_worker():  # it lasts for one pass, and its cache would be one more copy
            return start_read(self.source, ids)
        with self._lock:
            if self._index is None:
                self._index = slru.Slru.empty(self.capacity)
            index = self._index
            slots = slru.look_up(index, ids.numpy())
            hit, missed = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
            self.hits += len(hit)
            self.misses += len(missed)
        wanted = ids.numpy()[missed]
        try:
            # The source works while the hits are copied.
            pending = start_read(self.source, torch.from_numpy(wanted), self._pool.tensor)
            out = self._pool.tensor((len(ids), *self.shape[1:]), self.dtype)
            copy_rows(self._rows, slots[hit], out, hit)
        finally:
            with self._lock:
                slru.release(index, slots[hit])

        def finish() -> Tensor:
            rows = pending.result().detach().contiguous()
            copy_rows(rows, np.arange(len(missed)), out, missed)
            with self._lock:
                given = slru.admit(index, wanted)
                copy_rows(rows, np.flatnonzero(given >= 0), self._rows, given[given >= 0])
            return out

        return Later(finish)


def _forget() -> None:
    """A fork may have caught a cache in mid-edit, so the child starts with empty ones."""
    for cache in _caches:
        cache._reset()


os.register_at_fork(after_in_child=_forget)
