"""Ordering and moving records, which are the rows of a byte matrix."""

import numpy as np

from lightning_gnn.kernels.cpu.jit import copy_bytes, kernel, prefetch

_AHEAD = 16
_DIGIT = 11


@kernel
def distribute(data: np.ndarray, codes: np.ndarray, count: int, out: np.ndarray) -> np.ndarray:
    """Sort records stably by their codes, below `count`. Returns where each code's start."""
    starts, size = np.zeros(count + 1, np.int64), data.shape[1]
    for code in codes:
        starts[code + 1] += 1
    starts = np.cumsum(starts)
    cursor = starts.copy()
    for i in range(len(codes)):
        copy_bytes(out, cursor[codes[i]] * size, data, i * size, size)
        cursor[codes[i]] += 1
    return starts


@kernel
def collect(data: np.ndarray, runs: np.ndarray, first: int, last: int, out: np.ndarray) -> None:
    """Join the records with codes in [first, last). A row of `runs` is from `distribute`."""
    done, size = 0, data.shape[1]
    for code in range(first, last):
        for starts in runs:
            count = (starts[code + 1] - starts[code]) * size
            copy_bytes(out, done, data, starts[code] * size, count)
            done += count


@kernel
def take_field(data: np.ndarray, start: int, order: np.ndarray, out: np.ndarray) -> None:
    """`out[i]` gets the bytes from `start` of record `order[i]`, unless that is -1."""
    size, width = data.shape[1], out.shape[1]
    for i in range(len(order)):
        prefetch(data, np.int64(order[min(i + _AHEAD, len(order) - 1)]) * size + start)
        if order[i] >= 0:
            copy_bytes(out, i * width, data, order[i] * size + start, width)


@kernel
def count_ids(ids: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(ids)):
        prefetch(counts, np.int64(ids[min(i + _AHEAD, len(ids) - 1)]))
        counts[ids[i]] += 1


@kernel
def sort_pairs(
    keys: np.ndarray, others: np.ndarray, ranks: np.ndarray, starts: np.ndarray, work: np.ndarray
) -> None:
    """Into `work[0]`, the order of (key, other, rank) within each run between two `starts`.

    A radix sort, on runs that mostly fit the cache. `work` is [3, records].
    """
    counts = np.empty(1 << _DIGIT, np.int64)
    for run in range(len(starts) - 1):
        first, size = starts[run], starts[run + 1] - starts[run]
        if not size:
            continue
        final = work[0, first : first + size]
        for i in range(size):
            final[i] = first + i
        _sort_by(others, final, work[1, :size], work[2, :size], counts)
        _sort_by(keys, final, work[1, :size], work[2, :size], counts)
        start = 0
        for i in range(1, size + 1):
            a, b = final[start], final[min(i, size - 1)]
            if i == size or others[a] != others[b] or keys[a] != keys[b]:
                if i - start > 1:
                    _sort_ties(final[start:i], ranks)
                start = i


@kernel
def _sort_by(
    column: np.ndarray, order: np.ndarray, spare: np.ndarray, digits: np.ndarray, counts: np.ndarray
) -> None:
    low = high = column[order[0]]
    for at in order:
        low, high = min(low, column[at]), max(high, column[at])
    shift = 0
    while np.int64(high - low) >> shift:
        counts[:] = 0
        for i in range(len(order)):
            digits[i] = digit = (column[order[i]] - low) >> shift & (1 << _DIGIT) - 1
            counts[digit] += 1
        total = 0
        for digit in range(len(counts)):
            counts[digit], total = total, total + counts[digit]
        for i in range(len(order)):
            spare[counts[digits[i]]] = order[i]
            counts[digits[i]] += 1
        for i in range(len(order)):
            order[i] = spare[i]
        shift += _DIGIT


@kernel
def _sort_ties(order: np.ndarray, ranks: np.ndarray) -> None:
    """A Shell sort: in place, as one pair can have any number of edges."""
    gap = 1
    while gap < len(order) // 3:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, len(order)):
            moved, j = order[i], i
            while j >= gap and ranks[order[j - gap]] > ranks[moved]:
                order[j] = order[j - gap]
                j -= gap
            order[j] = moved
        gap //= 3


@kernel
def distribute_numbers(codes: np.ndarray, cursor: np.ndarray, out: np.ndarray) -> None:
    """The positions of `codes`, sorted stably by them. `cursor` has where each code's start."""
    for i in range(len(codes)):
        out[cursor[codes[i]]] = i
        cursor[codes[i]] += 1
