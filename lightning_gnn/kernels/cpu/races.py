"""Samplers that look at all of a node's edges: each edge gets a key, and the lowest keys win."""

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.bits import has, rank
from lightning_gnn.kernels.cpu.draws import GOLDEN, mix
from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch
from lightning_gnn.kernels.cpu.neighbors import DrawnArrays, Spans, lay_out, measure
from lightning_gnn.kernels.interface import BY_EDGE, BY_SOURCE, BY_TIME, Cutoffs, Race, Screen

# log2 from 1 to 2, times 2^40. Integers, so that every device computes the same keys.
LOGS = np.round(np.log2(1 + np.arange(1025) / 1024) * 2.0**40).astype(np.int64)
_MAX = np.iinfo(np.int64).max
_FEW = 64  # keys that are faster to compare all with all than to put through a heap
_NONE = np.empty(0, np.int64)
NO_CUTOFFS = Cutoffs(_NONE, _NONE, False)


def race_neighbors(
    indptr: np.ndarray,
    indices: np.ndarray,
    frontier: np.ndarray,
    fanout: int,
    race: Race,
    pool: BufferPool,
    screen: Screen,
    cutoffs: Cutoffs = NO_CUTOFFS,
    replace: bool = False,
) -> DrawnArrays:
    """Each node's winners, in the order of their positions. `degrees` counts those that ran."""
    spans, replace = measure(indptr, len(indices), frontier, screen, pool), replace and fanout > 0
    offsets, most = lay_out(spans.degrees, fanout, replace, pool)
    out = DrawnArrays(
        offsets,
        pool.array(most, indptr.dtype),
        pool.array(most, indices.dtype),
        pool.array(len(frontier), np.int64),
    )
    _run(indices, frontier, spans, screen, race, cutoffs, fanout, replace, out)
    total = offsets[-1]
    return out._replace(positions=out.positions[:total], neighbors=out.neighbors[:total])


@kernel
def _run(
    indices: np.ndarray,
    frontier: np.ndarray,
    spans: Spans,
    screen: Screen,
    race: Race,
    cutoffs: Cutoffs,
    fanout: int,
    replace: bool,
    out: DrawnArrays,
) -> None:
    u, last, done = np.uint64, len(frontier) - 1, 0
    widest = 1 + (spans.stored.max() if last >= 0 else 0)
    runners, keys, spare = np.empty((3, widest), np.int64)
    places = np.empty(max(widest, fanout if replace else 0), np.int64)
    sources, weights = np.empty(widest, indices.dtype), np.empty(widest)
    filtered = len(screen.kept) + len(screen.hidden) + len(race.weights) + len(cutoffs.times) > 0
    for i in range(len(frontier)):
        _look_ahead(indices, race.weights, cutoffs, spans, min(i + 3, last))
        start, count = spans.starts[i], spans.stored[i]
        if filtered:
            count = _enter(indices, spans, screen, race.weights, cutoffs, i, runners)
        state = mix(race.key + GOLDEN * u(frontier[i]))
        if len(cutoffs.limits):
            state = mix(state + GOLDEN * u(cutoffs.limits[i]))
        total = 0.0
        for j in range(u(count if len(race.weights) else 0)):
            weights[j] = race.weights[u(runners[j])]
            total += weights[j]
        won = count if fanout < 0 else fanout * (count > 0) if replace else min(count, fanout)
        if replace:
            _with_replacement(state, weights, total, count, places, won)
        elif won == count or not won:
            for j in range(u(won)):
                places[j] = j
        else:
            if race.by == BY_SOURCE and filtered:
                for j in range(u(count)):
                    sources[j] = indices[u(runners[j])]
                _by_source(race, sources, 0, count, keys)
            elif race.by == BY_SOURCE:
                _by_source(race, indices, start, count, keys)
            elif race.by == BY_EDGE:
                for j in range(u(count)):
                    keys[j] = mix(state + GOLDEN * (j + u(1))) >> u(1)
            else:
                for j in range(u(count)):
                    keys[j] = ~_time(indices, cutoffs, runners[j])
            # A guess at a limit that a few more than enough keys are below.
            wanted, limit = won + 2 * np.sqrt(won) + 2, np.int64(_MAX)
            if len(race.weights):
                _weigh(keys, weights, count)
                limit = np.float64(wanted / total / np.log(2) * 2.0**40).view(np.int64)
            elif wanted < count and race.by != BY_TIME:
                limit = np.int64(wanted / count * 2.0**62) * 2
            _lowest(keys, count, limit, won, spare, places)
        for j in range(u(won)):
            position = runners[u(places[j])] if filtered else start + places[j]
            out.positions[u(done) + j], out.neighbors[u(done) + j] = position, indices[u(position)]
        done += won
        out.indptr[i + 1], out.degrees[i] = done, count


@inlined
def _look_ahead(
    indices: np.ndarray, weights: np.ndarray, cutoffs: Cutoffs, spans: Spans, i: int
) -> None:
    # The hardware's own prefetcher takes over in longer lists.
    for at in range(spans.starts[i], spans.starts[i] + min(spans.stored[i], 256) + 15, 16):
        prefetch(indices, at)
        if len(weights):
            prefetch(weights, at)
        if len(cutoffs.times) and not cutoffs.of_sources:
            prefetch(cutoffs.times, at)
            prefetch(cutoffs.times, at + 8)


@inlined
def _time(indices: np.ndarray, cutoffs: Cutoffs, position: int) -> int:
    at = np.int64(indices[np.uint64(position)]) if cutoffs.of_sources else position
    return cutoffs.times[np.uint64(at)]


@inlined
def _enter(
    indices: np.ndarray,
    spans: Spans,
    screen: Screen,
    weights: np.ndarray,
    cutoffs: Cutoffs,
    i: int,
    runners: np.ndarray,
) -> int:
    """List the positions of node i's edges that may be drawn. Each filter is a branch-free pass."""
    u, start, count = np.uint64, spans.starts[i], 0
    if len(screen.kept):
        for position in range(start, start + spans.stored[i]):
            runners[u(count)] = position
            count += has(screen.kept, position)
    else:
        count = spans.stored[i]
        for j in range(u(count)):
            runners[j] = start + np.int64(j)
    if count > spans.degrees[i]:
        first, entered, count = rank(screen.kept, start), count, 0
        next_hidden = first - spans.ranks[i]
        for k in range(entered):
            hidden = next_hidden < len(screen.hidden) and screen.hidden[next_hidden] == first + k
            runners[count] = runners[k]
            count, next_hidden = count + (not hidden), next_hidden + hidden
    if len(weights):
        entered, count = count, 0
        for j in range(u(entered)):
            runners[u(count)] = position = runners[j]
            count += weights[u(position)] > 0
    if len(cutoffs.times):
        entered, count, limit = count, 0, cutoffs.limits[i]
        for j in range(u(entered)):
            runners[u(count)] = position = runners[j]
            count += _time(indices, cutoffs, position) < limit
    return count


@inlined
def _by_source(race: Race, sources: np.ndarray, start: int, count: int, keys: np.ndarray) -> None:
    u, key, next_key, phase_key, moved = (
        np.uint64,
        race.key,
        race.next_key,
        race.phase_key,
        race.moved,
    )
    if not moved:
        for j in range(u(count)):
            keys[j] = mix(key + GOLDEN * u(sources[u(start) + j])) >> u(1)
        return
    for j in range(u(count)):
        node = GOLDEN * u(sources[u(start) + j])
        keys[j] = mix((next_key if mix(phase_key + node) >> u(32) < u(moved) else key) + node) >> u(
            1
        )


@inlined
def _weigh(keys: np.ndarray, weights: np.ndarray, count: int) -> None:
    """From uniform keys to the bits of an exponential variate over the weight."""
    for j in range(np.uint64(count)):
        bits = np.float64(2**32 - (keys[j] >> 31)).view(np.int64)
        entry = np.uint64(bits >> 42 & 1023)
        low, high = LOGS[entry], LOGS[entry + np.uint64(1)]
        log = ((bits >> 52) - 1023 << 40) + low + ((high - low) * (bits >> 20 & 0x3FFFFF) >> 22)
        keys[j] = np.float64(np.float64((32 << 40) + 1 - log) / weights[j]).view(np.int64)


@inlined
def _lowest(
    keys: np.ndarray,
    count: int,
    limit: np.int64,
    wanted: int,
    spare: np.ndarray,
    places: np.ndarray,
) -> None:
    """The ascending places of the `wanted` lowest keys. Of equal keys, the first wins."""
    u, found = np.uint64, 0
    for j in range(u(count)):
        places[u(found)] = j
        found += keys[j] <= limit
    if found < wanted:
        found = count
        for j in range(u(count)):
            places[j] = j
    for j in range(u(found)):
        keys[j] = keys[u(places[j])]
    bar, ties = (
        _by_counting(keys, found, wanted) if found <= _FEW else _by_heap(keys, found, wanted, spare)
    )
    won = 0
    for j in range(u(found)):
        places[u(won)], tie = places[j], (keys[j] == bar) & (ties > 0)
        won, ties = won + ((keys[j] < bar) | tie), ties - tie


@inlined
def _by_counting(keys: np.ndarray, count: int, wanted: int) -> tuple[int, int]:
    """The highest key that wins, and how many equal ones win."""
    bar, most = np.int64(0), np.int64(-1)
    for j in range(np.uint64(count)):
        key, lower = keys[j], np.int64(0)
        for k in range(np.uint64(count)):
            lower += keys[k] < key
        better = -np.int64((lower < wanted) & (lower > most))
        bar, most = bar ^ (bar ^ key) & better, most ^ (most ^ lower) & better
    return int(bar), int(wanted - most)


@inlined
def _by_heap(keys: np.ndarray, count: int, wanted: int, heap: np.ndarray) -> tuple[int, int]:
    for j in range(wanted):
        heap[j] = _MAX
    for j in range(count - 1, -1, -1):  # later edges tend to have later times, and so lower keys
        key, at = keys[np.uint64(j)], 0
        if key >= heap[0]:
            continue
        while 2 * at + 1 < wanted:
            child = 2 * at + 1
            child += child + 1 < wanted and heap[child + 1] > heap[child]
            if heap[child] <= key:
                break
            heap[at], at = heap[child], child
        heap[at] = key
    ties = 0
    for j in range(wanted):
        ties += heap[j] == heap[0]
    return heap[0], ties


@inlined
def _with_replacement(
    state: np.uint64, weights: np.ndarray, total: float, count: int, places: np.ndarray, wanted: int
) -> None:
    """By the weights, or uniformly if their `total` is 0."""
    for j in range(1, count if total else 0):
        weights[j] += weights[j - 1]
    for j in range(wanted):
        share = (mix(state + GOLDEN * np.uint64(j + 1)) >> np.uint64(11)) / 2.0**53
        low, span = (0, count) if total else (int(share * count), 1)
        while span > 1:
            half = span >> 1
            low += half * (weights[low + half - 1] <= share * total)
            span -= half
        places[j] = low
