"""Adding sampled ids to a frontier. The new ones ascend, so that later reads walk memory forwards.

Where the ids are dense they are marked in a bit set, and otherwise they are sorted. Either way the
cost follows their number, and not the size of the graph.
"""

from collections.abc import Sequence

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.bits import count_bits
from lightning_gnn.kernels.cpu.compact import check_batch_nodes
from lightning_gnn.kernels.cpu.jit import inlined, kernel

WORDS_PER_ID = 4  # of the bit set, which can be scanned in the time of sorting one id
_DIGIT_BITS = 9
_NEW, _KNOWN = range(2)
_PART = 2048  # ids
_GROUP = 4


def extend_frontier(
    known: np.ndarray, parts: Sequence[np.ndarray], num_nodes: int, pool: BufferPool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct `known` ids and then the others in `parts`; and each part's int32 positions."""
    count = len(known) + sum(len(part) for part in parts)
    if count == len(known):
        return known, [np.empty(0, np.int32) for _ in parts]
    ids = pool.array(check_batch_nodes(min(count, num_nodes)) + _GROUP, np.int64)
    ids[: len(known)] = known
    if num_nodes // 64 <= WORDS_PER_ID * count:
        size, positions = _by_marking(known, parts, num_nodes, ids, pool)
    else:
        size, positions = _by_sorting(known, parts, num_nodes, ids, pool)
    return ids[:size], positions


def _by_marking(
    known: np.ndarray,
    parts: Sequence[np.ndarray],
    num_nodes: int,
    ids: np.ndarray,
    pool: BufferPool,
) -> tuple[int, list[np.ndarray]]:
    # Two bit sets, each with the count of the bits before every word.
    num_words = num_nodes // 64 + 1
    words = pool.array(2 * num_words, np.int64).reshape(2, num_words)
    counts = pool.array(2 * num_words, np.int32).reshape(2, num_words)
    words[:] = 0
    _mark(known, num_nodes, words[_KNOWN])
    for part in parts:
        _mark(part, num_nodes, words[_NEW])
    known_positions = pool.array(len(known), np.int32)
    size = _list_new(words, counts, known_positions, ids)
    positions = [pool.array(len(part), np.int32) for part in parts]
    for part, out in zip(parts, positions):
        _look_up(part, words, counts, known_positions, out)
    return size, positions


def _by_sorting(
    known: np.ndarray,
    parts: Sequence[np.ndarray],
    num_nodes: int,
    ids: np.ndarray,
    pool: BufferPool,
) -> tuple[int, list[np.ndarray]]:
    sizes = [len(part) for part in parts]
    count = check_batch_nodes(len(known) + sum(sizes))
    keys = pool.array(2 * count, np.int64).reshape(2, count)
    origins = pool.array(2 * count, np.int32).reshape(2, count)
    np.concatenate([known, *parts], out=keys[0])
    # Few ids get short digits, as every value of a digit costs time too.
    bits = max(num_nodes - 1, 1).bit_length()
    passes = -(-bits // min(max(count.bit_length() - 1, 4), _DIGIT_BITS))
    _radix_sort(keys, origins, num_nodes, passes, -(-bits // passes))
    positions = pool.array(count, np.int32)
    size = _label_sorted(keys[passes % 2], origins[passes % 2], len(known), ids, positions)

    by_part, start = [], len(known)
    for part_size in sizes:
        by_part.append(positions[start : start + part_size])
        start += part_size
    return size, by_part


@kernel
def _mark(ids: np.ndarray, num_nodes: int, words: np.ndarray) -> None:
    for i in range(len(ids)):
        node = np.int64(ids[i])
        if np.uint64(node) >= np.uint64(num_nodes):
            raise IndexError("A node id is outside the graph.")
        words[np.uint64(node >> 6)] |= np.int64(1) << (node & 63)


@inlined
def _rank(words: np.ndarray, counts: np.ndarray, node: np.int64) -> np.uint64:
    at = np.uint64(node >> 6)
    return np.uint64(counts[at] + count_bits(words[at] & ~(-1 << (node & 63))))


@kernel
def _list_new(
    words: np.ndarray, counts: np.ndarray, known_positions: np.ndarray, ids: np.ndarray
) -> int:
    """List the new ids after the known ones in `ids`, and note the known ones' places by rank."""
    size, num_known = len(known_positions), 0
    for w in range(words.shape[1]):
        word = words[_NEW, w] & ~words[_KNOWN, w]
        words[_NEW, w], counts[_NEW, w], counts[_KNOWN, w] = word, size, num_known
        num_known += count_bits(words[_KNOWN, w])
        stop = size + count_bits(word)
        # In whole groups, as the end of a loop over single bits cannot be predicted.
        for group in range(size, max(stop, size + 1), _GROUP):
            for place in range(_GROUP):
                ids[np.uint64(group + place)] = 64 * w + count_bits(~word & (word - 1))
                word &= word - 1
        size = stop
    for i in range(len(known_positions)):
        known_positions[_rank(words[_KNOWN], counts[_KNOWN], ids[i])] = i
    return size


@kernel
def _look_up(
    ids: np.ndarray,
    words: np.ndarray,
    counts: np.ndarray,
    known_positions: np.ndarray,
    out: np.ndarray,
) -> None:
    """Each id is first taken as new. The known ones are listed without a branch, and corrected."""
    u = np.uint64
    new_words, new_counts = words[_NEW], counts[_NEW]
    known_words, known_counts = words[_KNOWN], counts[_KNOWN]
    listed = np.empty(_PART + 1, np.uint32)
    for start in range(0, len(ids), _PART):
        count = 0
        for i in range(u(start), u(min(start + _PART, len(ids)))):
            node = np.int64(ids[i])
            out[i] = _rank(new_words, new_counts, node)
            listed[u(count)] = i
            count += ~(new_words[u(node >> 6)] >> (node & 63)) & 1
        for j in range(count):
            node = np.int64(ids[listed[j]])
            out[listed[j]] = known_positions[_rank(known_words, known_counts, node)]


@kernel
def _radix_sort(
    keys: np.ndarray, origins: np.ndarray, num_nodes: int, passes: int, bits: int
) -> None:
    """Sort `keys[0]` stably, to and fro between the two rows. `origins` follows where each was."""
    u = np.uint64
    low_bits = (1 << bits) - 1
    starts = np.zeros((passes, 1 << bits), np.int32)
    for i in range(keys.shape[1]):
        key = keys[0, i]
        if u(key) >= u(num_nodes):
            raise IndexError("A node id is outside the graph.")
        origins[0, i] = i
        for turn in range(passes):
            starts[turn, u(key >> (turn * bits) & low_bits)] += 1
    for turn in range(passes):
        cursor, total = starts[turn], 0
        for digit in range(len(cursor)):
            cursor[digit], total = total, total + cursor[digit]
        keys_in, keys_out = keys[turn % 2], keys[1 - turn % 2]
        origins_in, origins_out = origins[turn % 2], origins[1 - turn % 2]
        for i in range(len(keys_in)):
            bucket = u(keys_in[i] >> (turn * bits) & low_bits)
            place = np.uint32(cursor[bucket])
            cursor[bucket] = place + 1
            keys_out[place], origins_out[place] = keys_in[i], origins_in[i]


@kernel
def _label_sorted(
    keys: np.ndarray, origins: np.ndarray, num_known: int, ids: np.ndarray, positions: np.ndarray
) -> int:
    """A known id leads its equals, as the sort is stable."""
    size, previous, label = num_known, -1, 0
    for i in range(len(keys)):
        key, origin = keys[i], int(origins[i])
        if key != previous:
            label = origin if origin < num_known else size
            ids[np.uint64(size)] = key
            size += origin >= num_known
        positions[np.uint64(origin)] = label
        previous = key
    return size


@kernel
def pair_sources(
    indptr: np.ndarray, sources: np.ndarray, pairs: np.ndarray, shift: int, out: np.ndarray
) -> None:
    """As `Kernels.pair_sources`."""
    for row in range(len(pairs)):
        low_bits = pairs[row] & ~(-1 << shift)
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            out[edge] = np.int64(sources[edge]) << shift | low_bits


@kernel
def split_pairs(
    pairs: np.ndarray, shift: int, cutoffs: np.ndarray, nodes: np.ndarray, times: np.ndarray
) -> None:
    """As `Kernels.split_pairs`."""
    for i in range(len(pairs)):
        nodes[i], times[i] = pairs[i] >> shift, cutoffs[np.uint64(pairs[i] & ~(-1 << shift))]
