"""Rows that stay on disk."""

import math
import mmap
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError, check_int
from lightning_gnn.features.store import FeatureStore, Later, Pending, check_rows
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.files import ALIGN, read_rows
from lightning_gnn.kernels.cpu.gather import as_bytes

_REQUEST_BYTES = 1 << 19
_MIN_ROWS = 16  # for a thread


class DiskStore(FeatureStore):
    """A `.npy` file, read in sorted, merged requests by several threads.

    Args:
        path: The file. Its array must be in row-major order.
        threads: Requests in flight. They wait for the disk, so there may be more than cores.
        dtype: To take the stored bytes as, such as bfloat16, which NumPy lacks.

    Attributes:
        direct: Whether reads bypass the page cache, as they do where the file system allows it.

    Example:
        >>> np.save("extra.npy", np.ones((100, 4), np.float32))
        >>> store = lg.DiskStore("extra.npy")
        >>> graph.with_features({"extra": store}).schema.feature_size(name="extra")
        4
    """

    fork_safe = True
    _executor: ThreadPoolExecutor | None

    def __init__(
        self, path: str | os.PathLike[str], *, threads: int = 32, dtype: torch.dtype | None = None
    ) -> None:
        self.path = Path(path).absolute()
        self._threads = check_int("threads", threads, 1)
        shape, stored, self._header = _describe(self.path)
        if dtype and dtype.itemsize != stored.itemsize:
            raise InputError(f"{path} holds {stored}, which cannot be taken as {dtype}.")
        super().__init__(shape, dtype or stored)
        self._width = math.prod(shape[1:]) * stored.itemsize
        self._descriptor, self.direct = _open(self.path)
        weakref.finalize(self, os.close, self._descriptor)
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._threads, self.dtype)

    def read(self, ids: Tensor) -> Pending:
        """Start reading rows from the file.

        Args:
            ids: int64 row ids on the host, which may repeat.

        Returns:
            An object whose `result()` waits for the rows and gives them.
        """
        check_rows(ids, len(self))
        if self._process != os.getpid():
            self._reset()  # a fork has none of the threads
        out = self._pool.tensor((len(ids), *self.shape[1:]), self.dtype)
        if not out.numel():
            return Later(lambda: out)
        places = np.argsort(ids.numpy())
        rows = ids.numpy()[places]
        target = as_bytes(out)
        size = max(len(rows) // (2 * self._threads), _MIN_ROWS)
        with self._lock:
            if self._executor is None:
                self._executor = ThreadPoolExecutor(self._threads, "lightning_gnn-disk")
            jobs = [
                self._executor.submit(self._read, rows[i : i + size], places[i : i + size], target)
                for i in range(0, len(rows), size)
            ]

        def finish() -> Tensor:
            for job in jobs:
                job.result()
            return out

        return Later(finish)

    def close(self) -> None:
        """End the threads. A later read starts them again."""
        with self._lock:
            executor, self._executor = self._executor, None
        if executor:
            executor.shutdown()
        self._pool.clear()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._pool = BufferPool()
        self._executor = None
        self._local = threading.local()

    def _read(self, rows: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
        if not hasattr(self._local, "bounce"):
            self._local.bounce = _aligned(max(_REQUEST_BYTES, (self._width // ALIGN + 2) * ALIGN))
        file = (self._descriptor, self._header, self._width)
        offset = read_rows(*file, rows, places, self._local.bounce, out)
        if offset >= 0:
            raise OSError(f"Cannot read {self.path} at byte {offset:,}. Was it cut or changed?")


def _reopen(path: Path, threads: int, dtype: torch.dtype) -> DiskStore:
    return DiskStore(path, threads=threads, dtype=dtype)


def _describe(path: Path) -> tuple[tuple[int, ...], torch.dtype, int]:
    try:
        # A map reads only the header, checks the size, and refuses pickled objects.
        array = np.lib.format.open_memmap(path, "r")
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if not array.shape or not array.flags.c_contiguous:
        raise InputError(f"{path} is not stored by rows. Save `np.ascontiguousarray` of it.")
    return array.shape, dtype, array.offset


def _open(path: Path) -> tuple[int, bool]:
    with suppress(AttributeError, OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [_aligned(ALIGN).data], 0)
            return descriptor, True
        except OSError:
            os.close(descriptor)
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return descriptor, False


def _aligned(size: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
