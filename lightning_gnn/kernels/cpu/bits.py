"""Sets of edge positions at two bits each, which can be counted and indexed without a scan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from lightning_gnn.kernels.cpu.jit import inlined, kernel

CHUNK = 1 << 22  # positions at once; a multiple of 64
_ONE, _ONES, _HIGHS = map(np.uint64, (1, 0x0101010101010101, 0x8080808080808080))
# At 8 * byte + n, the place of the byte's n-th set bit.
_PLACES = np.array(
    [([b for b in range(8) if byte >> b & 1] + [0] * 8)[:8] for byte in range(256)], np.uint8
).ravel()


class BitSet:
    """A subset of range(size).

    `table[2 * w]` has the bits of positions 64 * w onwards, and `table[2 * w + 1]` counts the
    members before them. Side by side, both come in one cache line.
    """

    def __init__(self, words: np.ndarray, size: int) -> None:
        self.size = size
        self.table = np.empty(2 * len(words), np.int64)
        _interleave(words, size, self.table)

    @classmethod
    def of(cls, parts: Iterable[np.ndarray], size: int) -> BitSet:
        """From arrays of positions, which must be in range."""
        words = np.zeros(size // 64 + 1, np.int64)
        for positions in parts:
            _set(words, positions)
        return cls(words, size)

    @classmethod
    def of_marks(cls, parts: Iterable[np.ndarray], size: int) -> BitSet:
        """From a boolean for each position, in parts of `CHUNK`."""
        packed = np.zeros(8 * (size // 64 + 1), np.uint8)
        for i, marks in enumerate(parts):
            bits = np.packbits(marks, bitorder="little")
            packed[i * CHUNK // 8 :][: len(bits)] = bits
        return cls(packed.view(np.int64), size)

    def __len__(self) -> int:
        return int(self.ranks(np.array([self.size]))[0])

    def __or__(self, other: BitSet) -> BitSet:
        return BitSet(self.table[::2] | other.table[::2], self.size)

    def __and__(self, other: BitSet) -> BitSet:
        return BitSet(self.table[::2] & other.table[::2], self.size)

    def __sub__(self, other: BitSet) -> BitSet:
        return BitSet(self.table[::2] & ~other.table[::2], self.size)

    def __invert__(self) -> BitSet:
        return BitSet(~self.table[::2], self.size)

    def __getitem__(self, ranks: np.ndarray) -> np.ndarray:
        """The members at these places in ascending order, each below `len(self)`."""
        return _select_all(self.table, ranks)

    def has(self, positions: np.ndarray) -> np.ndarray:
        return members_among(self.table, positions)

    def ranks(self, positions: np.ndarray) -> np.ndarray:
        """How many members lie below each position, which may be `size`."""
        return _rank_all(self.table, positions)

    def parts(self) -> Iterator[np.ndarray]:
        """All members, ascending, in arrays of bounded size."""
        words = self.table[::2]
        for start in range(0, self.size, CHUNK):
            packed = words[start // 64 :][: CHUNK // 64].copy().view(np.uint8)
            yield start + np.flatnonzero(np.unpackbits(packed, bitorder="little").view(bool))

    def members(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self.parts()])


def members_among(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """An empty table stands for every position."""
    if not len(table):
        return np.ones(len(positions), bool)
    return (table[positions >> 6 << 1] >> (positions & 63) & 1).astype(bool)


def chunks(size: int) -> Iterator[np.ndarray]:
    """range(size) in parts of `CHUNK`."""
    return (np.arange(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@inlined
def has(table: np.ndarray, position: int) -> bool:
    """Here and below, an empty table stands for every position."""
    return not len(table) or bool(table[np.uint64(position >> 6 << 1)] >> (position & 63) & 1)


@inlined
def rank(table: np.ndarray, position: int) -> int:
    if not len(table):
        return position
    at = position >> 6 << 1
    return table[np.uint64(at + 1)] + count_bits(table[np.uint64(at)] & ~(-1 << (position & 63)))


@inlined
def select(table: np.ndarray, number: int, start: int, stop: int) -> Any:
    """The member of rank `number`, which is known to lie in [start, stop)."""
    u = np.uint64
    at, span = start >> 6, ((stop - 1) >> 6) - (start >> 6) + 1
    while span > 1:
        half = span >> 1
        at += half & ((table[u(2 * (at + half) + 1)] - number - 1) >> 63)
        span -= half
    word, rest = u(table[u(2 * at)]), u(number - table[u(2 * at + 1)])
    # Byte b of `sums` counts the bits of bytes 0 to b, so one subtraction finds the right byte.
    sums = word - ((word >> _ONE) & u(0x5555555555555555))
    sums = (sums & u(0x3333333333333333)) + ((sums >> u(2)) & u(0x3333333333333333))
    sums = ((sums + (sums >> u(4))) & u(0x0F0F0F0F0F0F0F0F)) * _ONES
    shift = u(8 * count_bits(np.int64(((rest * _ONES | _HIGHS) - sums) & _HIGHS)))
    rest -= (sums << u(8) >> shift) & u(255)
    return 64 * at + np.int64(shift) + np.int64(_PLACES[((word >> shift) & u(255)) * u(8) + rest])


@kernel
def last_not_above(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Binary searches that take each step together, so that their cache misses overlap."""
    places, span = np.zeros(len(values), np.int64), len(ordered)
    while span > 1:
        half = span >> 1
        for i in range(len(values)):
            places[i] += half & ((ordered[np.uint64(places[i] + half)] - values[i] - 1) >> 63)
        span -= half
    return places


@kernel
def _interleave(words: np.ndarray, size: int, table: np.ndarray) -> None:
    before = 0
    for w in range(len(words)):
        word = words[w] & ~(-1 << (size & 63)) if w == len(words) - 1 else words[w]
        table[2 * w], table[2 * w + 1] = word, before
        before += count_bits(word)


@kernel
def _set(words: np.ndarray, positions: np.ndarray) -> None:
    for position in positions:
        words[position >> 6] |= np.int64(1) << (position & 63)


@kernel
def _select_all(table: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    out = last_not_above(table[1::2], ranks)
    for i in range(len(ranks)):
        out[i] = select(table, ranks[i], 64 * out[i], 64 * out[i] + 1)
    return out


@kernel
def _rank_all(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    out = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        out[i] = rank(table, np.int64(positions[i]))
    return out
