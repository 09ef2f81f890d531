"""Counting and indexing the edges that an `EdgeMask` allows, as `kernels.cpu.bits` does."""

import triton
import triton.language as tl

from lightning_gnn.kernels.cuda.jit import unsigned


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    sums = word - ((word >> 1) & 0x5555555555555555)
    sums = (sums & 0x3333333333333333) + ((sums >> 2) & 0x3333333333333333)
    return ((((sums + (sums >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int64)


@triton.jit
def count_below(
    ordered: tl.tensor, stride: tl.tensor, size: tl.tensor, value: tl.tensor
) -> tl.tensor:
    """How many of each lane's `size` ascending entries are below its `value`."""
    count, span = value * 0, value * 0 + size
    while tl.max(span) > 0:
        half = span // 2
        lower = (span > 0) & (tl.load(ordered + (count + half) * stride, span > 0, 0) < value)
        count, span = (
            tl.where(lower, count + half + 1, count),
            tl.where(lower, span - half - 1, half),
        )
    return count


@triton.jit
def rank(table: tl.tensor, position: tl.tensor, live: tl.tensor) -> tl.tensor:
    at = table + position // 64 * 2
    lower = (unsigned(position * 0 + 1) << unsigned(position % 64)) - 1
    return tl.load(at + 1, live, 0) + _count_bits(unsigned(tl.load(at, live, 0)) & lower)


@triton.jit
def select(
    table: tl.tensor, number: tl.tensor, start: tl.tensor, stop: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The member of rank `number`, which is known to lie in [start, stop)."""
    first, later = start // 64, tl.where(live, (stop - 1) // 64 - start // 64, 0)
    at = first + count_below(table + 2 * first + 3, 2, later, number + 1)
    word, position = unsigned(tl.load(table + 2 * at, live, 0)), 64 * at
    rest = number - tl.load(table + 2 * at + 1, live, 0)
    for turn in tl.static_range(6):
        low = _count_bits(word & ((1 << (32 >> turn)) - 1))
        word = tl.where(rest >= low, word >> (32 >> turn), word)
        position += tl.where(rest >= low, 32 >> turn, 0)
        rest -= tl.where(rest >= low, low, 0)
    return position
