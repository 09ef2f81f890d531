"""A graph's arrays as one GPU reaches them: resident, pinned, cached, or by staged copies."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.features import pinning
from lightning_gnn.features.store import (
    FeatureStore,
    Later,
    Pending,
    Storage,
    check_rows,
    start_read,
)
from lightning_gnn.kernels.device import Device

_Key = tuple[int, torch.Size, torch.dtype]
_FILL_BYTES = 1 << 28


@dataclass(frozen=True)
class _Cache:
    rows: Tensor  # on the device
    slots: Tensor  # int32, by node, -1 if absent: on the device if the source is pinned


class DeviceStore:
    """Reads rows onto the device, on the current stream. An array that was not placed is staged.

    Place the arrays, call `ready`, and then read from any thread.
    """

    def __init__(self, device: Device) -> None:
        self.gpu = device
        self.device = device.device
        self.private_bytes = 0  # of pinned memory that this process does not share
        self._resident: dict[_Key, Tensor] = {}
        self._pinned: dict[_Key, tuple[Tensor, Tensor]] = {}  # the array, and its pinned form
        self._caches: dict[_Key, _Cache] = {}
        self._adopted: list[Tensor] = []
        self._counters: Tensor | None = None
        # Also for a store that is dropped unclosed: pinned memory must not be freed as it is.
        held = (self._pinned, self._resident, self._caches)
        self._release = weakref.finalize(self, _release, device, *held)
        self._release.atexit = False

    def load(self, arrays: Sequence[Tensor]) -> None:
        """Copy arrays to the device."""
        for array in arrays:
            self._resident[_key(array)] = self._copy(array)

    def adopt(self, arrays: Sequence[Tensor]) -> None:
        """Copy those that are not on the device yet. This may follow `ready`."""
        new = [array for array in arrays if _key(array) not in self._resident]
        if new:
            with torch.inference_mode(False), self.gpu.use(None):
                self.load(new)
                self._adopted += new  # or another array could take an address that is a key here
                self.ready()

    def pin(
        self,
        arrays: Sequence[Tensor],
        file_of: Callable[[Tensor], Path | None],
        may_copy: bool = True,
    ) -> None:
        """Pin all of the arrays, or raise OSError and pin none."""
        done: dict[_Key, tuple[Tensor, Tensor]] = {}
        private = 0
        try:
            for array in arrays:
                if not array.numel():
                    self.load([array])
                elif _key(array) not in done:
                    pin = pinning.pin(self.gpu, array, file_of(array), may_copy)
                    done[_key(array)] = (array, pin.tensor)
                    if not pin.shared:
                        private += array.nbytes
                    self._probe(array, pin.tensor)
        except OSError:
            _unpin_all(self.gpu, done)
            raise
        self._pinned |= done
        self.private_bytes += private

    def cache(self, array: Storage, hottest: np.ndarray, budget: int) -> int:
        """Keep as many of the `hottest` rows on the device as fit. Returns the bytes taken."""
        pinned = _key(array) in self._pinned
        overhead = 4 * len(array) if pinned else 0  # the slots are then on the device too
        row_bytes = array.nbytes // len(array)
        chosen = torch.from_numpy(np.sort(hottest[: max(budget - overhead, 0) // row_bytes]))
        if not len(chosen):
            return 0
        slots = torch.full((len(array),), -1, dtype=torch.int32)
        slots[chosen] = torch.arange(len(chosen), dtype=torch.int32)
        rows = self.gpu.empty((len(chosen), *array.shape[1:]), array.dtype)
        size = max(_FILL_BYTES // row_bytes, 1)  # in parts: the host may have less memory
        for part, ids in zip(rows.split(size), chosen.split(size)):
            part.copy_(start_read(array, ids).result(), non_blocking=True)
        cache = _Cache(rows, self._copy(slots) if pinned else slots)
        self._caches[_key(array)] = cache
        self._counters = self._copy(torch.zeros(2, dtype=torch.int64))
        return overhead + cache.rows.nbytes

    def ready(self) -> None:
        """Wait for the copies, which were queued on this stream, so that others may read them."""
        self.gpu.drain()

    def locate(self, array: np.ndarray) -> Tensor:
        """A placed array, as kernels can read it."""
        key = _key(torch.from_numpy(array))
        return self._resident[key] if key in self._resident else self._pinned[key][1]

    def rows_of(self, array: Storage) -> FeatureStore:
        """An array or a lower tier, as a tier whose rows arrive on the device."""
        return _OnDevice(self, array)

    def start(self, array: Storage, index: Tensor) -> Pending:
        """Start reading `array[index]` onto the device. The index may be on either side."""
        gpu = self.gpu
        key = _key(array)
        cache = self._caches.get(key)
        if key in self._resident:
            rows = self._launch(self._resident[key], gpu.upload(index), False, None, None)
            return Later(lambda: rows)
        if key in self._pinned:
            rows = self._launch(self._pinned[key][1], gpu.upload(index), True, cache, None)
            return Later(lambda: rows)
        if gpu.holds(index):
            index = gpu.download(index)
        if not cache:
            return self._stage(array, index)
        slots = cache.slots.numpy()[index.numpy()]
        missed = self._stage(array, torch.from_numpy(index.numpy()[slots < 0]))

        def finish() -> Tensor:
            among_missed = gpu.upload(torch.from_numpy(np.cumsum(slots < 0) - 1))
            found = gpu.upload(torch.from_numpy(slots))
            return self._launch(missed.result().contiguous(), among_missed, False, cache, found)

        return Later(finish)

    def hit_rate(self) -> float | None:
        """The share of rows so far that came from a cache; None before any lookup in one."""
        if self._counters is None:
            return None
        self.gpu.drain()  # every loader stream adds to the counters
        hits, lookups = self.gpu.download(self._counters).tolist()
        return hits / lookups if lookups else None

    def close(self) -> None:
        """Free and unpin everything. Later reads are staged."""
        self._release()
        self._counters = None

    def _probe(self, array: Tensor, pinned: Tensor) -> None:
        """A driver can accept memory that kernels then cannot read at its host address."""
        ends = torch.tensor([0, len(array) - 1])
        try:
            rows = self._launch(pinned, self.gpu.upload(ends), True, None, None)
        except ValueError as error:  # Triton's launcher, on a pointer that it cannot map
            raise OSError(error) from error
        if not torch.equal(self.gpu.download(rows), array[ends]):
            raise OSError("kernels read other values from it")

    def _copy(self, array: Tensor) -> Tensor:
        # Not `upload`, whose pinned staging block would be as large as the array, and be kept.
        return self.gpu.empty(array.shape, array.dtype).copy_(array, non_blocking=True)

    def _stage(self, array: Storage, index: Tensor) -> Pending:
        rows = start_read(array, index, self.gpu.pinned)
        return Later(lambda: self.gpu.upload(rows.result()))

    def _launch(
        self,
        source: Tensor,
        index: Tensor,
        pinned: bool,
        cache: _Cache | None,
        slots: Tensor | None,
    ) -> Tensor:
        from lightning_gnn.kernels.cuda import gather

        cached = None
        if cache and self._counters is not None:
            lookup = cache.slots if slots is None else slots
            cached = gather.Cached(cache.rows, lookup, slots is not None, self._counters)
        return gather.gather_rows(self.gpu, source, index, pinned, cached)


class _OnDevice(FeatureStore):
    def __init__(self, store: DeviceStore, array: Storage) -> None:
        super().__init__(array.shape, array.dtype, store.device)
        self._store = store
        self._array = array

    def read(self, ids: Tensor) -> Pending:
        return self._store.start(self._array, ids)

    def start(self, index: Tensor, allocate: object = None) -> Pending:
        if not self._store.gpu.holds(index):  # checking ids on the device would mean waiting for it
            check_rows(index, len(self))
        return self.read(index)


def _release(device: Device, pinned: dict[_Key, Any], *on_device: dict[_Key, Any]) -> None:
    if pinned or any(on_device):
        device.drain()  # queued kernels still read these arrays
    _unpin_all(device, pinned)
    for arrays in on_device:
        arrays.clear()


def _unpin_all(device: Device, pinned: dict[_Key, tuple[Tensor, Tensor]]) -> None:
    while pinned:
        _, (array, _mapping) = pinned.popitem()
        pinning.unpin(device, array)


def _key(array: Storage) -> _Key:
    if isinstance(array, FeatureStore):
        return id(array), array.shape, array.dtype
    return array.data_ptr() if array.numel() else 0, array.shape, array.dtype
