"""Host memory that is reused from batch to batch.

A fresh allocation of a batch's size costs a page fault for every 4 KB, which is more than filling
it does. So large arrays come from blocks that stay mapped.
"""

import math
import mmap
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import DTypeLike

HUGE_PAGE = 1 << 21
_SMALL_BYTES = 1 << 17  # below this, malloc reuses memory by itself
_SPARE_BLOCKS = 8


class BufferPool:
    """Lends uninitialised arrays. A block is lent again only when nothing refers to its array.

    Thread-safe. Dropping the pool frees each block as soon as its borrower lets go.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[int, list[tuple[mmap.mmap, weakref.ref]]] = defaultdict(list)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def array(self, count: int, dtype: DTypeLike) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        return np.empty(count, dtype) if size < _SMALL_BYTES else self._lend(size).view(dtype)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        storage = torch.from_numpy(self._lend(size)).untyped_storage()
        # Not a view, which autograd would forbid a custom Function's caller to edit in place.
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()

    def _lend(self, size: int) -> np.ndarray:
        # Rounding up costs only address space: pages that are never touched are never resident.
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            blocks = self._blocks[capacity]
            free = [i for i, (_, loan) in enumerate(blocks) if loan() is None]
            for i in reversed(free[_SPARE_BLOCKS:]):
                del blocks[i]
            block = blocks.pop(free[0])[0] if free else _map(capacity)
            # Every view and tensor made from this array keeps it alive.
            array = np.frombuffer(block, np.uint8, size)
            blocks.insert(0, (block, weakref.ref(array)))
        return array


def _map(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    prefer_huge_pages(block)
    return block


def prefer_huge_pages(block: mmap.mmap) -> None:
    """A hint that saves TLB misses on random access. Systems without huge pages reject it."""
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
