"""Row gather from device or pinned memory, through an optional cache."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_gnn.kernels.cuda.jit import kernel
from lightning_gnn.kernels.device import Device

_WORDS = {4: torch.int32, 2: torch.int16, 1: torch.int8}
_TILE_WORDS = 4096  # with 8 warps, four 16-byte loads in flight for each thread


class Cached(NamedTuple):
    rows: Tensor
    slots: Tensor  # int32: where a row is in `rows`, or -1
    by_position: bool  # whether `slots` goes with the index, and not with the source's rows
    counters: Tensor  # int64: hits and lookups


def gather_rows(
    device: Device, source: Tensor, index: Tensor, pinned: bool, cached: Cached | None = None
) -> Tensor:
    """`source[index]`, on the device. A cached row is not read from `source`."""
    out = device.empty((len(index), *source.shape[1:]), source.dtype)
    if not out.numel():
        return out
    row_bytes = out.nbytes // len(index)
    word = _WORDS[math.gcd(4, row_bytes, source.data_ptr())]
    width = row_bytes // word.itemsize
    columns = min(triton.next_power_of_2(width), 256)
    rows = min(_TILE_WORDS // columns, 1024)
    # One program runs on one multiprocessor. A few fill the bus, and the model keeps the rest.
    programs = max(device.multiprocessors() // (8 if pinned else 2), 2)

    def words(tensor: Tensor) -> Tensor:
        return tensor.view(-1).view(torch.uint8).view(word)

    # Without a cache, its arguments are never read.
    cache = (words(cached.rows), cached.slots, cached.counters) if cached else (index,) * 3
    device.launch(
        copy_rows,
        (min(triton.cdiv(len(index), rows), programs),),
        words(source if source.numel() else out),
        index,
        words(out),
        *cache,
        len(index),
        CACHED=cached is not None,
        BY_POSITION=cached is not None and cached.by_position,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8,
    )
    return out


# With aligned pointers and a constant width, Triton loads 16 bytes at a time where rows allow it.
@kernel("source", "out", "cache")
def copy_rows(
    source: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    counters: tl.tensor,
    size: tl.int64,
    CACHED: tl.constexpr,
    BY_POSITION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * ROWS
    while start < size:
        i = start + tl.arange(0, ROWS)
        real = i < size
        row = tl.load(index + i, real, 0).to(tl.int64)
        missed = real
        if CACHED:
            slot = tl.load(slots + (i if BY_POSITION else row), real, -1).to(tl.int64)
            missed = real & (slot < 0)
            tl.atomic_add(counters, tl.sum((slot >= 0).to(tl.int64)), sem="relaxed")
            tl.atomic_add(counters + 1, tl.sum(real.to(tl.int64)), sem="relaxed")
        for first in range(0, WIDTH, COLUMNS):
            column = (first + tl.arange(0, COLUMNS))[None, :]
            inside = column < WIDTH
            words = tl.load(source + row[:, None] * WIDTH + column, missed[:, None] & inside, 0)
            if CACHED:
                hit = (slot >= 0)[:, None] & inside
                words |= tl.load(cache + slot[:, None] * WIDTH + column, hit, 0)
            tl.store(out + i[:, None] * WIDTH + column, words, real[:, None] & inside)
        start += tl.num_programs(0) * ROWS
