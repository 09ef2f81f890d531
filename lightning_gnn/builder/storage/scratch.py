"""Working memory that spills to disk."""

import math
import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from lightning_gnn.graph.window import NO_RESERVE
from lightning_gnn.kernels.buffers import prefer_huge_pages

_HELD_BYTES = 1 << 16


class Scratch:
    """Allocates arrays in memory while they fit its budget, and in mapped files beyond it.

    The system can drop a mapped file's pages. The files have no name, so even a kill leaves none
    behind.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder
        self._free = budget
        self._lock = threading.RLock()  # a finaliser can run while it is held

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        count = shape if isinstance(shape, int) else math.prod(shape)
        size = max(count * np.dtype(dtype).itemsize, 1)
        with self._lock:
            fits = size <= self._free
            if fits:
                self._free -= size
        if fits:
            data = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            weakref.finalize(data, self._release, size)
            prefer_huge_pages(data)
        else:
            with self.file() as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):
                    # Claim the space now: a full disk is an OSError here, but SIGBUS in the map.
                    os.posix_fallocate(file.fileno(), 0, size)
                data = mmap.mmap(file.fileno(), size)
        return np.frombuffer(data, dtype, count).reshape(shape)

    def file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.folder)

    def _release(self, size: int) -> None:
        with self._lock:
            self._free += size


class Spill:
    """An array of unknown length, which is appended to and then mapped. A small one has no file."""

    def __init__(self, scratch: Scratch, dtype: DTypeLike) -> None:
        self._scratch = scratch
        self._file: IO[bytes] | None = None
        self._held = bytearray()  # until there is a file
        self._dtype = np.dtype(dtype)
        self.count = 0

    def append(self, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8).data
        if self._file is None and len(self._held) + len(data) > _HELD_BYTES:
            self._file = self._scratch.file()
            weakref.finalize(self, self._file.close)
            self._file.write(self._held)
            self._held.clear()
        if self._file is None:
            self._held += data
        else:
            self._file.write(data)
        self.count += values.size

    def read(self) -> np.ndarray:
        if self._file is None:
            return np.frombuffer(self._held.copy(), self._dtype)
        self._file.flush()
        # Copy-on-write, as torch takes no read-only memory.
        data = mmap.mmap(self._file.fileno(), 0, mmap.MAP_PRIVATE | NO_RESERVE)
        prefer_huge_pages(data)
        return np.frombuffer(data, self._dtype)
