"""LABOR, which looks at all of a node's edges: each gets a key, and the lowest keys win."""

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.bits import has, rank
from lightning_gnn.kernels.cpu.jit import inlined, kernel, pasted, prefetch_far
from lightning_gnn.kernels.cpu.neighbors import SampledArrays, Spans, lay_out, measure
from lightning_gnn.kernels.cpu.pairs import count_below
from lightning_gnn.kernels.cpu.rng import GOLDEN, mix
from lightning_gnn.kernels.cpu.topk import MAX_KEY, keep_lowest, shortlist
from lightning_gnn.kernels.interface import EdgeMask, PriorityKeys

# log2 from 1 to 2, times 2^40. Integers, so that every device computes the same keys.
LOGS = np.round(np.log2(1 + np.arange(1025) / 1024) * 2.0**40).astype(np.int64)


def sample_by_priority(
    indptr: np.ndarray,
    indices: np.ndarray,
    frontier: np.ndarray,
    fanout: int,
    priorities: PriorityKeys,
    pool: BufferPool,
    edge_mask: EdgeMask,
) -> SampledArrays:
    """Each node's edges with the lowest keys, by position. `degrees` counts the eligible ones."""
    spans = measure(indptr, len(indices), frontier, edge_mask, pool)
    offsets, most = lay_out(spans.degrees, fanout, False, pool)
    out = SampledArrays(
        offsets,
        pool.array(most, indptr.dtype),
        pool.array(most, indices.dtype),
        pool.array(len(frontier), np.int64),
    )
    _run(indices, frontier, spans, edge_mask, priorities, fanout, out)
    total = offsets[-1]
    return out._replace(positions=out.positions[:total], neighbors=out.neighbors[:total])


@kernel
def _run(
    indices: np.ndarray,
    frontier: np.ndarray,
    spans: Spans,
    edge_mask: EdgeMask,
    priorities: PriorityKeys,
    fanout: int,
    out: SampledArrays,
) -> None:
    u, last, done = np.uint64, len(frontier) - 1, 0
    widest = 64 + (spans.stored.max() if last >= 0 else 0)
    candidates, keys, spare = np.zeros((3, widest), np.int64)
    places = np.empty(widest, np.int64)
    weights = np.ones(widest)
    weighted = len(priorities.weights) > 0
    masked = len(edge_mask.kept) + len(edge_mask.hidden) > 0
    for i in range(len(frontier)):
        _look_ahead(indices, priorities.weights, spans, min(i + 3, last))
        start, count = spans.starts[i], spans.stored[i]
        # Unless some are ineligible, the candidates are the positions from `start`: no list.
        listed = masked or (weighted and _count_zeros(priorities.weights, start, count) > 0)
        if listed:
            count = _list_candidates(indices, spans, edge_mask, priorities.weights, i, candidates)
        if weighted:
            _collect(priorities.weights, listed, candidates, start, count, weights)
        state = mix(priorities.key + GOLDEN * u(frontier[i]))
        won = count if fanout < 0 else min(count, fanout)
        if won == count or not won:
            for j in range(u(won)):
                places[j] = j
        else:
            _collect(indices, listed, candidates, start, count, keys)
            _by_source(priorities, count, keys)
            for j in range(count if weighted else 0):
                position = candidates[u(j)] if listed else start + j
                keys[u(j)] ^= _shuffle_copy(indices, start, position, state)
            # A guess at a limit that a few more than enough keys are below.
            wanted, limit = won + 2 * np.sqrt(won) + 2, np.int64(MAX_KEY)
            if weighted:
                share = wanted / _weigh(keys, weights, count)
                limit = np.float64(share / np.log(2) * 2.0**40).view(np.int64)
            elif wanted < count:
                limit = np.int64(wanted / count * 2.0**62) * 2 | (1 << 41) - 1
            found = shortlist(keys, count, limit, won, places)
            # Only now, for speed: no change of these bits takes a key across the limit.
            for j in range(u(0 if weighted else found)):
                position = candidates[u(places[j])] if listed else start + places[j]
                keys[j] ^= _shuffle_copy(indices, start, position, state)
            keep_lowest(keys, found, won, spare, places)
        for j in range(u(won)):
            position = candidates[u(places[j])] if listed else start + places[j]
            out.positions[u(done) + j], out.neighbors[u(done) + j] = position, indices[u(position)]
        done += won
        out.indptr[i + 1], out.degrees[i] = done, count


@inlined
def _padded(count: int) -> np.uint64:
    """A vectorised loop takes its last few items one by one, which costs more than spare ones."""
    return np.uint64((count + 31) // 32 * 32)


@inlined
def _look_ahead(indices: np.ndarray, weights: np.ndarray, spans: Spans, i: int) -> None:
    # The hardware's own prefetcher takes over in longer lists.
    for at in range(spans.starts[i], spans.starts[i] + min(spans.stored[i], 512) + 15, 16):
        prefetch_far(indices, at)
        if len(weights):
            prefetch_far(weights, at)


@inlined
def _list_candidates(
    indices: np.ndarray,
    spans: Spans,
    edge_mask: EdgeMask,
    weights: np.ndarray,
    i: int,
    candidates: np.ndarray,
) -> int:
    """List the positions of node i's edges that may be drawn. Each filter is a branch-free pass."""
    u, start, count = np.uint64, spans.starts[i], 0
    if len(edge_mask.kept):
        for position in range(start, start + spans.stored[i]):
            candidates[u(count)] = position
            count += has(edge_mask.kept, position)
    else:
        count = spans.stored[i]
        for j in range(u(count)):
            candidates[j] = start + np.int64(j)
    if count > spans.degrees[i]:
        first, entered, count = rank(edge_mask.kept, start), count, 0
        next_hidden = first - spans.ranks[i]
        for k in range(entered):
            hidden = (
                next_hidden < len(edge_mask.hidden) and edge_mask.hidden[next_hidden] == first + k
            )
            candidates[count] = candidates[k]
            count, next_hidden = count + (not hidden), next_hidden + hidden
    if len(weights):
        entered, count = count, 0
        for j in range(u(entered)):
            candidates[u(count)] = position = candidates[j]
            count += weights[u(position)] > 0
    return count


@pasted
def _count_zeros(values: np.ndarray, start: int, count: int) -> int:
    zeros = 0
    for j in range(np.uint64(count)):
        zeros += values[np.uint64(start) + j] == 0
    return zeros


@pasted
def _collect(
    values: np.ndarray,
    listed: bool,
    candidates: np.ndarray,
    start: int,
    count: int,
    out: np.ndarray,
) -> None:
    if listed:
        for j in range(np.uint64(count)):
            out[j] = values[np.uint64(candidates[j])]
    else:
        for j in range(min(_padded(count), np.uint64(len(values) - start))):
            out[j] = values[np.uint64(start) + j]


@inlined
def _shuffle_copy(indices: np.ndarray, start: int, position: int, state: np.uint64) -> int:
    """Parallel edges share their source's variate, so the first would win every tie. This gives
    the others' keys a change in the ten lowest bits that `_weigh` reads.
    """
    source = indices[np.uint64(position)]
    if position == start or indices[np.uint64(position - 1)] != source:
        return 0
    number = position - count_below(indices, start, position, source)
    return int(np.int64(mix(state + GOLDEN * np.uint64(number)) >> np.uint64(54)) << 31)


@pasted
def _by_source(priorities: PriorityKeys, count: int, keys: np.ndarray) -> None:
    """From sources to their keys, in place and without a branch, so that it is vectorised."""
    u, key, phase_key, moved = np.uint64, priorities.key, priorities.phase_key, priorities.moved
    if not moved:
        for j in range(_padded(count)):
            keys[j] = mix(key + GOLDEN * u(keys[j])) >> u(1)
        return
    change = priorities.next_key - key
    for j in range(_padded(count)):
        node = GOLDEN * u(keys[j])
        has_moved = u((np.int64(mix(phase_key + node) >> u(32)) - moved) >> 63)
        keys[j] = mix(key + (change & has_moved) + node) >> u(1)


@pasted
def _weigh(keys: np.ndarray, weights: np.ndarray, count: int) -> float:
    """From uniform keys to the bits of an exponential variate over the weight. Returns about the
    sum of the weights.
    """
    for j in range(_padded(count)):
        bits = np.float64(2**32 - (keys[j] >> 31)).view(np.int64)
        entry = np.uint64(bits >> 42 & 1023)
        low, high = LOGS[entry], LOGS[entry + np.uint64(1)]
        log = ((bits >> 52) - 1023 << 40) + low + ((high - low) * (bits >> 20 & 0x3FFFFF) >> 22)
        keys[j] = np.float64(np.float64((32 << 40) + 1 - log) / weights[j]).view(np.int64)
    a = b = c = d = 0.0  # four sums, since each addition waits for the one before it
    for k in range(0, count - 3, 4):
        at = np.uint64(k)
        a, b = a + weights[at], b + weights[at + np.uint64(1)]
        c, d = c + weights[at + np.uint64(2)], d + weights[at + np.uint64(3)]
    return a + b + c + d + (count % 4) * weights[count - 1]
