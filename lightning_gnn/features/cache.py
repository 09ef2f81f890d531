"""A cache in host memory, over any store."""

import os
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError, parse_bytes
from lightning_gnn.features.store import FeatureStore, Later, Pending, Storage, start_read
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu import slru
from lightning_gnn.kernels.cpu.gather import copy_rows

_MAX_SLOTS = 2**30


class CachedStore(FeatureStore):
    """Keeps the rows of `source` that are read again and again. A scan does not displace them.

    Args:
        source: A store or a tensor.
        cache_bytes: For the rows and their index of 36 bytes each, as a number or like "4GB".
    """

    def __init__(self, source: Storage, cache_bytes: int | str) -> None:
        if not isinstance(source, Storage) or source.device.type != "cpu":
            raise InputError(
                f"CachedStore takes a store or tensor on the host, not {source!r:.80}."
            )
        super().__init__(source.shape, source.dtype)
        self.source, self.cache_bytes = source, parse_bytes("cache_bytes", cache_bytes)
        slot_bytes = self.nbytes // max(len(self), 1) + slru.BYTES_PER_SLOT
        self.capacity = min(self.cache_bytes // slot_bytes, len(self), _MAX_SLOTS)
        self.hits = self.misses = 0
        self._pool, self._lock, self._process = BufferPool(), threading.Lock(), os.getpid()
        self._index = slru.Slru.empty(self.capacity)
        with torch.inference_mode(False):
            self._rows = BufferPool().tensor((self.capacity, *self.shape[1:]), self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedStore, (self.source, self.cache_bytes)

    def read(self, ids: Tensor) -> Pending:
        if self._process != os.getpid():  # a fork may have caught the cache in mid-edit
            return start_read(self.source, ids)
        with self._lock:
            slots = slru.look_up(self._index, ids.numpy())
            hit, missed = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
            self.hits, self.misses = self.hits + len(hit), self.misses + len(missed)
        wanted = ids.numpy()[missed]
        try:
            # The source works while the hits are copied.
            pending = start_read(self.source, torch.from_numpy(wanted), self._pool.tensor)
            out = self._pool.tensor((len(ids), *self.shape[1:]), self.dtype)
            copy_rows(self._rows, slots[hit], out, hit)
        finally:
            with self._lock:
                slru.release(self._index, slots[hit])

        def finish() -> Tensor:
            rows = pending.result().detach().contiguous()
            copy_rows(rows, np.arange(len(missed)), out, missed)
            with self._lock:
                given = slru.admit(self._index, wanted)
                copy_rows(rows, np.flatnonzero(given >= 0), self._rows, given[given >= 0])
            return out

        return Later(finish)
