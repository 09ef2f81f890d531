"""A hash table of node ids, and their order. The caller owns every array, which may be a file.

An integer id is its own key. A text id's key is its hash, and its bytes decide among equal keys.
Text is `(offsets, data)`, as in Arrow; both are empty for integers.
"""

import numpy as np

from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch
from lightning_gnn.kernels.cpu.rng import mix

Text = tuple[np.ndarray, np.ndarray]
_AHEAD = 24


@inlined
def _compare(ours: Text, i: int, theirs: Text, j: int) -> int:
    a, b = ours[0][i], theirs[0][j]
    size_a, size_b = ours[0][i + 1] - a, theirs[0][j + 1] - b
    for k in range(min(size_a, size_b)):
        if ours[1][a + k] != theirs[1][b + k]:
            return np.int64(ours[1][a + k]) - np.int64(theirs[1][b + k])  # type: ignore[return-value]
    return size_a - size_b


@inlined
def _home(slots: np.ndarray, key: int) -> np.int64:
    return 2 * np.int64(mix(np.uint64(key)) & np.uint64(len(slots) // 2 - 1))


@inlined
def _seek(slots: np.ndarray, known: Text, keys: np.ndarray, text: Text, i: int) -> np.int64:
    """The slot that has id i, or else the free one that it would get."""
    prefetch(slots, _home(slots, keys[min(i + _AHEAD, len(keys) - 1)]))
    at = _home(slots, keys[i])
    while slots[at + 1]:
        if slots[at] == keys[i] and not (
            len(text[0]) and _compare(known, slots[at + 1] - 1, text, i)
        ):
            break
        at = (at + 2) & (len(slots) - 1)
    return at


@kernel
def find(slots: np.ndarray, known: Text, keys: np.ndarray, text: Text, out: np.ndarray) -> None:
    """Each id's number, or -1. A slot is a key and then its number plus one; 0 marks a free one."""
    for i in range(len(keys)):
        out[i] = slots[_seek(slots, known, keys, text, i) + 1] - 1


@kernel
def insert(
    slots: np.ndarray, stored: np.ndarray, known: Text, count: int, keys: np.ndarray, text: Text
) -> np.ndarray:
    """Number the new ids from `count`, and mark them. All arrays must have room for all."""
    new = np.zeros(len(keys), np.bool_)
    for i in range(len(keys)):
        at = _seek(slots, known, keys, text, i)
        if slots[at + 1]:
            continue
        slots[at], slots[at + 1], stored[count], new[i] = keys[i], count + 1, keys[i], True
        if len(text[0]):
            end = known[0][count]
            for k in range(text[0][i], text[0][i + 1]):
                known[1][end] = text[1][k]
                end += 1
            known[0][count + 1] = end
        count += 1
    return new


@kernel
def rehash(slots: np.ndarray, keys: np.ndarray) -> None:
    for i in range(len(keys)):
        prefetch(slots, _home(slots, keys[min(i + _AHEAD, len(keys) - 1)]))
        at = _home(slots, keys[i])
        while slots[at + 1]:
            at = (at + 2) & (len(slots) - 1)
        slots[at], slots[at + 1] = keys[i], i + 1


@kernel
def sort_text(text: Text, here: np.ndarray, there: np.ndarray) -> np.ndarray:
    """The numbers of distinct texts in byte order, by merging between two [count, 2] arrays."""
    (offsets, data), count = text, len(here)
    shared = offsets[1] if count else 0
    for i in range(count):
        shared = min(shared, offsets[i + 1] - offsets[i])
        for k in range(shared):
            if data[offsets[i] + k] != data[k]:
                shared = k
                break
    # The first bytes that differ travel with each number, which spares most looks at the text.
    for i in range(count):
        lead = 0
        for k in range(offsets[i] + shared, offsets[i] + shared + 7):
            lead = lead << 8 | (data[k] if k < offsets[i + 1] else 0)
        here[i, 0], here[i, 1] = lead, i
    width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            a, b = start, middle
            for out in range(start, stop):
                first = b == stop
                if a < middle and b < stop:
                    gap = here[a, 0] - here[b, 0]
                    first = (gap if gap else _compare(text, here[a, 1], text, here[b, 1])) < 0
                taken = a if first else b
                there[out, 0], there[out, 1] = here[taken, 0], here[taken, 1]
                a, b = a + first, b + (not first)
        here, there, width = there, here, 2 * width
    return here[:, 1]
