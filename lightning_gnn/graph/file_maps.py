"""Maps of files that hold no file descriptor.

Python's `mmap` keeps one for each map, and a graph with many relations has more files than a
process may keep open.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from lightning_gnn.graph.window import NO_RESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value


def map_file(path: Path) -> np.ndarray:
    """Its bytes, copy-on-write: pages are shared, and no edit reaches the file or crashes."""
    data = _map(path, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | NO_RESERVE)
    if len(data) and hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(data.ctypes.data, len(data), mmap.MADV_HUGEPAGE)  # a hint, so it may fail
    return data


def map_read_only(path: Path) -> np.ndarray:
    return _map(path, mmap.PROT_READ, mmap.MAP_SHARED)


class _Region:
    """The base of a map's arrays. It is unmapped after the last of them."""

    def __init__(self, address: int, size: int, is_read_only: bool) -> None:
        data = (address, is_read_only)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}
        # Not at exit, when another thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def _map(path: Path, access: int, flags: int) -> np.ndarray:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, access, flags, file.fileno(), 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return np.asarray(_Region(address, size, is_read_only=not access & mmap.PROT_WRITE))
