"""The edges between the nodes of each of many small groups.

A destination costs the lesser of its degree, and its group's size times the logarithm of that
degree. So a hub is searched and not read.
"""

from typing import NamedTuple

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.bits import has, rank
from lightning_gnn.kernels.cpu.jit import inlined, kernel, prefetch_far
from lightning_gnn.kernels.cpu.neighbors import Spans, check_block_edges, measure
from lightning_gnn.kernels.cpu.pairs import count_below
from lightning_gnn.kernels.cpu.rng import GOLDEN
from lightning_gnn.kernels.interface import EdgeMask

_SEARCH_COST = 48  # about as many edges can be read in the time of one binary search
_FILTER_SLOTS = 64  # for each member, so that few other nodes pass the filter
_MAX_FILTER = 1 << 24
_ROWS_AHEAD = 4


class GroupedNodes(NamedTuple):
    """Distinct (node, group) pairs, int64. It is fastest where a group's rows are together."""

    ids: np.ndarray
    groups: np.ndarray


class Cutoffs(NamedTuple):
    """Destination row i has only the edges with a time below `limits[i]`."""

    limits: np.ndarray
    times: np.ndarray  # by position; empty for no cut-off
    of_sources: bool  # whether `times` is by source instead


NO_CUTOFFS = Cutoffs(np.empty(0, np.int64), np.empty(0, np.int64), False)


class InducedEdges(NamedTuple):
    """CSC over the destination rows."""

    indptr: np.ndarray  # int32
    sources: np.ndarray  # int32 rows
    positions: np.ndarray  # in the graph's CSC
    degrees: np.ndarray  # int64, of each destination in the graph, less masked edges


class _Members(NamedTuple):
    """The source rows by group, and two tables that hold one group at a time."""

    ids: np.ndarray  # by row
    rows: np.ndarray  # group g's are rows[starts[g]:starts[g + 1]]
    starts: np.ndarray
    filter: np.ndarray  # 1 at the low bits of each member's id
    table: np.ndarray  # open addressing from an id to its row, or -1


def induced_edges(
    indptr: np.ndarray,
    indices: np.ndarray,
    src: GroupedNodes,
    dst: GroupedNodes,
    num_groups: int,
    edge_mask: EdgeMask,
    cutoffs: Cutoffs,
    pool: BufferPool,
) -> InducedEdges:
    """Every edge from a row of `src` to a row of `dst` in the same group."""
    spans = measure(indptr, len(indices), dst.ids, edge_mask, pool)
    members = _members(src, num_groups)
    offsets = np.zeros(len(dst.ids) + 1, np.int64)
    candidates = np.empty(1 + spans.stored.max(initial=0), np.int64)
    sources = np.empty(0, np.int32)
    positions = np.empty(0, indptr.dtype)
    row = 0
    while row < len(dst.ids):
        # The number of edges is not known beforehand. The kernel stops when its arrays are full.
        capacity = max(2 * len(sources), 8 * len(dst.ids))
        sources = _grown(sources, capacity, pool)
        positions = _grown(positions, capacity, pool)
        inputs = (indices, spans, dst.groups, members, edge_mask, cutoffs)
        row = _fill(*inputs, row, candidates, offsets, sources, positions)
        check_block_edges(offsets[row], -1)
    # With cut-offs, the graph's degrees would count edges of the future.
    degrees = np.diff(offsets) if len(cutoffs.times) else spans.degrees
    total = offsets[-1]
    return InducedEdges(offsets.astype(np.int32), sources[:total], positions[:total], degrees)


def _members(nodes: GroupedNodes, num_groups: int) -> _Members:
    sizes = np.bincount(nodes.groups, minlength=num_groups)
    largest = int(sizes.max(initial=1))
    filter_size = min(1 << (_FILTER_SLOTS * largest).bit_length(), _MAX_FILTER)
    return _Members(
        nodes.ids,
        rows=np.argsort(nodes.groups, kind="stable"),
        starts=np.concatenate([[0], np.cumsum(sizes)]),
        filter=np.zeros(filter_size, np.uint8),
        table=np.full(1 << (2 * largest).bit_length(), -1, np.int32),
    )


def _grown(array: np.ndarray, capacity: int, pool: BufferPool) -> np.ndarray:
    larger = pool.array(capacity, array.dtype)
    larger[: len(array)] = array
    return larger


@kernel
def _fill(
    indices: np.ndarray,
    spans: Spans,
    groups: np.ndarray,
    members: _Members,
    edge_mask: EdgeMask,
    cutoffs: Cutoffs,
    first_row: int,
    candidates: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    positions: np.ndarray,
) -> int:
    """Write the edges of the rows from `first_row`. Returns the first row that did not fit."""
    loaded, row, done = -1, first_row, offsets[first_row]
    while row < len(groups):
        soon = min(row + _ROWS_AHEAD, len(groups) - 1)
        for ahead in range(0, min(spans.stored[soon], 256) + 15, 16):
            prefetch_far(indices, spans.starts[soon] + ahead)
        if groups[row] != loaded:
            _unload(members, loaded)
            loaded = groups[row]
            _load(members, loaded)

        start, stop = spans.starts[row], spans.starts[row] + spans.stored[row]
        group_size = members.starts[loaded + 1] - members.starts[loaded]
        if stop - start > _SEARCH_COST * group_size:
            count = _search(indices, start, stop, members, loaded, candidates)
        else:
            count = _scan(indices, start, stop, members.filter, candidates)
        if done + count > len(sources):
            break
        for i in range(count):
            position = candidates[i]
            source = members.table[_slot(members, indices[position])]
            if source >= 0 and _is_visible(indices, edge_mask, cutoffs, row, position):
                sources[done], positions[done] = source, position
                done += 1
        row += 1
        offsets[row] = done
    _unload(members, loaded)
    return row


@inlined
def _scan(indices: np.ndarray, start: int, stop: int, passes: np.ndarray, out: np.ndarray) -> int:
    """List the edges whose sources pass the filter. A sum, since a branch would be mispredicted."""
    count, low_bits = 0, np.uint64(len(passes) - 1)
    for position in range(start, stop):
        out[np.uint64(count)] = position
        count += passes[np.uint64(indices[np.uint64(position)]) & low_bits]
    return count


@inlined
def _search(
    indices: np.ndarray, start: int, stop: int, members: _Members, group: int, out: np.ndarray
) -> int:
    """List the edges from each member, parallel ones too. A node's edges are sorted by source."""
    count = 0
    for i in range(members.starts[group], members.starts[group + 1]):
        node = members.ids[members.rows[i]]
        position = count_below(indices, start, stop, node)
        while position < stop and indices[position] == node:
            out[count] = position
            count += 1
            position += 1
    return count


@inlined
def _is_visible(
    indices: np.ndarray, edge_mask: EdgeMask, cutoffs: Cutoffs, row: int, position: int
) -> bool:
    if not has(edge_mask.kept, position):
        return False
    hidden = edge_mask.hidden
    if len(hidden):
        number = rank(edge_mask.kept, position)
        at = count_below(hidden, 0, len(hidden), number)
        if at < len(hidden) and hidden[at] == number:
            return False
    if len(cutoffs.times):
        timed = np.int64(indices[position]) if cutoffs.of_sources else position
        return cutoffs.times[timed] < cutoffs.limits[row]
    return True


@inlined
def _home(members: _Members, node: int) -> np.int64:
    return np.int64((np.uint64(node) * GOLDEN) >> np.uint64(32)) & (len(members.table) - 1)


@inlined
def _slot(members: _Members, node: int) -> np.int64:
    """Where the node is in the table, or the empty slot where it would go."""
    slot = _home(members, node)
    while members.table[slot] >= 0 and members.ids[members.table[slot]] != node:
        slot = (slot + 1) & (len(members.table) - 1)
    return slot


@inlined
def _load(members: _Members, group: int) -> None:
    for i in range(members.starts[group], members.starts[group + 1]):
        node = members.ids[members.rows[i]]
        members.filter[node & (len(members.filter) - 1)] = 1
        members.table[_slot(members, node)] = members.rows[i]


@inlined
def _unload(members: _Members, group: int) -> None:
    """Empty the tables in time proportional to the group. -1 stands for no group."""
    if group < 0:
        return
    for i in range(members.starts[group], members.starts[group + 1]):
        node = members.ids[members.rows[i]]
        members.filter[node & (len(members.filter) - 1)] = 0
        slot = _home(members, node)
        while members.table[slot] >= 0:  # the whole run, since all of it belongs to this group
            members.table[slot] = -1
            slot = (slot + 1) & (len(members.table) - 1)
