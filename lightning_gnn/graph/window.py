"""Seeing one machine's rows of an array at their place in the whole."""

import ctypes
import math
import mmap
import os
import sys
from pathlib import Path

import numpy as np

# Lets a private map be larger than memory. Python names the flag only from 3.13.
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_FIXED = 0x10  # on Linux and macOS alike


def window(path: Path, rows: np.ndarray, first: int, total: int) -> np.ndarray:
    """An array of `total` rows that has `rows`, the end of a file, from `first` on.

    So ids and edge positions are the same on every machine. All other rows are zeros that take
    address space but no memory.
    """
    size = path.stat().st_size
    row_bytes = rows.itemsize * math.prod(rows.shape[1:])
    header = size - rows.nbytes
    at = first * row_bytes + -first * row_bytes % mmap.PAGESIZE  # where the file begins
    length = at + size + (total - first - len(rows)) * row_bytes
    flags = mmap.MAP_PRIVATE | NO_RESERVE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    region = mmap.mmap(-1, length, flags | mmap.MAP_ANONYMOUS, access)
    data = np.frombuffer(region, np.uint8)
    system_map = ctypes.CDLL(None, use_errno=True).mmap
    system_map.restype = ctypes.c_void_p
    system_map.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    with path.open("rb") as file:
        address = data.ctypes.data + at
        if system_map(address, size, access, flags | _FIXED, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    data[at : at + header] = 0
    start = at + header - first * row_bytes
    return data[start:].view(rows.dtype).reshape(total, *rows.shape[1:])
