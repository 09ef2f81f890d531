"""Drawing edges in proportion to their weights, by binary searches in running sums.

A node draws in rounds. Each round draws as many edges as are still wanted, with replacement, from
the gaps between the edges that are hidden or chosen, and keeps the distinct ones. That is the same
as drawing them one after another. A gap's weight is a difference of sums, which is precise where
the edges ascend by weight. In another order, a node whose remainder is tiny sums its weights anew.
"""

import numpy as np

from lightning_gnn.kernels.cpu.bits import has, rank, select
from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch
from lightning_gnn.kernels.cpu.neighbors import Spans
from lightning_gnn.kernels.cpu.pairs import count_below
from lightning_gnn.kernels.cpu.rng import GOLDEN, mix
from lightning_gnn.kernels.interface import Draw, EdgeMask, EdgeOrder

_TINY = 2.0**-24  # of a node's weight
_ROWS_AHEAD = 2


@kernel
def draw_ranks(
    order: EdgeOrder,
    spans: Spans,
    offsets: np.ndarray,
    streams: np.ndarray,
    draw: Draw,
    edge_mask: EdgeMask,
    out: np.ndarray,
) -> None:
    """Write each row's edges from its offset, as ranks among those that the mask allows."""
    kept, hidden = edge_mask
    most = max(min(draw.fanout, len(out)), 0)
    removed = np.empty(len(hidden) + most + 1, np.int64)  # ascending, from the row's first slot
    totals = np.empty(len(removed) + 1, np.float64)
    searches = np.empty((3, most), np.int64)
    for row in range(len(streams)):
        soon = min(row + _ROWS_AHEAD, len(streams) - 1)
        if spans.degrees[soon] > draw.fanout:
            for part in range(1, 17):
                prefetch(order.sums, spans.starts[soon] + (spans.stored[soon] * part >> 4) - 1)
        done, end = np.int64(offsets[row]), np.int64(offsets[row + 1])
        if done == end or (end - done == spans.degrees[row] and not draw.replace):
            for j in range(end - done):
                out[done + j] = spans.ranks[row] + j
            continue

        start, size = spans.starts[row], spans.stored[row]
        first_hidden = rank(kept, start) - spans.ranks[row]
        num_hidden = rank(kept, start + size) - rank(kept, start) - spans.degrees[row]
        for h in range(num_hidden):
            number = hidden[first_hidden + h]
            removed[h] = (
                select(kept, number, start, start + size) if len(kept) else number
            ) - start
        num_removed = num_hidden
        sums = order.sums[start : start + size]
        state = mix(draw.key + GOLDEN * np.uint64(streams[row]))
        while done < end:
            total = _weigh_gaps(sums, removed, num_removed, totals)
            if len(order.weights) and total <= _TINY * sums[size - 1]:
                sums = _sum_anew(order, kept, start, size, removed[:num_removed])
                total = _weigh_gaps(sums, removed, num_removed, totals)
            wanted = end - done
            for j in range(wanted):
                state += GOLDEN
                target = np.float64(mix(state) >> np.uint64(11)) * 2.0**-53 * total
                _aim(sums, removed, num_removed, totals, target, searches, j)
            _search(sums.view(np.int64), searches, wanted)
            for j in range(wanted):
                slot = searches[0, j]
                if not draw.replace:
                    if not _insert(removed, num_removed, slot):
                        continue
                    num_removed += 1
                number = rank(kept, start + slot)
                out[done] = number - count_below(
                    hidden, first_hidden, first_hidden + num_hidden, number
                )
                done += 1


@inlined
def _before(sums: np.ndarray, slot: int) -> float:
    return sums[np.uint64(slot - 1)] if slot else 0.0


@inlined
def _weigh_gaps(sums: np.ndarray, removed: np.ndarray, count: int, totals: np.ndarray) -> float:
    """`totals[g]` is the weight of the gaps before gap g, which ends at `removed[g]`."""
    removed[count] = len(sums)
    first, totals[0] = 0, 0.0
    for gap in range(count + 1):
        totals[gap + 1] = totals[gap] + (_before(sums, removed[gap]) - _before(sums, first))
        first = removed[gap] + 1
    return totals[count + 1]


@inlined
def _aim(
    sums: np.ndarray,
    removed: np.ndarray,
    count: int,
    totals: np.ndarray,
    target: float,
    searches: np.ndarray,
    j: int,
) -> None:
    """Set search j's first slot, its span, and the bits of the sum that it must exceed."""
    gap, span = 0, count + 1
    while span > 1:
        half = span >> 1
        gap += half & -int(totals[np.uint64(gap + half)] <= target)
        span -= half
    first = removed[gap - 1] + 1 if gap else 0
    value = np.float64(_before(sums, first) + (target - totals[gap])).view(np.int64)
    # Rounding must not take it past the gap's last edge.
    highest = np.float64(_before(sums, removed[gap])).view(np.int64) - 1
    searches[0, j], searches[1, j] = first, removed[gap] - first
    searches[2, j] = min(value, highest)


@inlined
def _search(bits: np.ndarray, searches: np.ndarray, count: int) -> None:
    """All take each step together, so that their cache misses overlap."""
    u, widest = np.uint64, 0
    for j in range(u(count)):
        widest = max(widest, searches[1, j])
    while widest > 1:
        for j in range(u(count)):
            half = searches[1, j] >> 1
            probe = bits[u(searches[0, j] + max(half - 1, 0))]
            searches[0, j] += half & ((probe - searches[2, j] - 1) >> 63)
            searches[1, j] -= half
        widest -= widest >> 1


@inlined
def _insert(removed: np.ndarray, count: int, slot: int) -> bool:
    """Returns whether the slot is new. It has no branch that depends on the slot's place."""
    u, copies = np.uint64, 0
    for i in range(u(count)):
        copies += removed[i] == slot
    if copies:
        return False
    for i in range(u(count)):
        removed[i], slot = min(removed[i], slot), max(removed[i], slot)
    removed[u(count)] = slot
    return True


@kernel
def _sum_anew(
    order: EdgeOrder, kept: np.ndarray, start: int, size: int, removed: np.ndarray
) -> np.ndarray:
    weights = np.zeros(size)
    for slot in range(size):
        if has(kept, start + slot):
            weights[slot] = order.weights[order.positions[start + slot]]
    for slot in removed:
        weights[slot] = 0
    return np.cumsum(weights)
