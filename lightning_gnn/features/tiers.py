"""The host's tiers under one graph's features."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from lightning_gnn.features.cache import CachedStore
from lightning_gnn.features.disk import DiskStore
from lightning_gnn.features.store import FeatureStore, Storage


class HostTiers:
    """The disk readers and caches of arrays. An array without one is read where it is."""

    def __init__(self) -> None:
        self._tiers: dict[int, tuple[Storage, FeatureStore]] = {}  # by the identity of the first
        self.disks: list[DiskStore] = []
        self.caches: list[CachedStore] = []

    def locate(self, storage: Storage) -> Storage:
        return self._tiers[id(storage)][1] if id(storage) in self._tiers else storage

    def read_from_disk(
        self, arrays: Sequence[Storage], file_of: Callable[[Tensor], Path | None]
    ) -> None:
        """Read the arrays that are mapped from a file through a `DiskStore` instead."""
        for array in arrays:
            file = file_of(array) if isinstance(array, Tensor) and array.numel() else None
            if file:
                self.disks.append(DiskStore(file, dtype=array.dtype))
                self._tiers[id(array)] = array, self.disks[-1]

    def cache(self, arrays: Sequence[Storage], budget: int) -> None:
        """Share the budget by size among the arrays that are not read from memory."""
        located = [(array, self.locate(array)) for array in arrays]
        slow = [(array, tier) for array, tier in located if isinstance(tier, FeatureStore)]
        total = max(sum(tier.nbytes for _, tier in slow), 1)
        for array, tier in slow:
            self.caches.append(CachedStore(tier, budget * tier.nbytes // total))
            self._tiers[id(array)] = array, self.caches[-1]

    def hit_rate(self) -> float | None:
        lookups = sum(cache.hits + cache.misses for cache in self.caches)
        return sum(cache.hits for cache in self.caches) / lookups if lookups else None

    def close(self) -> None:
        for disk in self.disks:
            disk.close()
