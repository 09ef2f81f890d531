"""Finding nodes' edges in many relations at once. A run is one node's edges in one relation."""

from typing import NamedTuple

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.compact import check_batch_nodes
from lightning_gnn.kernels.cpu.jit import kernel, prefetch

_AHEAD = 8


class FoundRuns(NamedTuple):
    """A frontier's runs, by relation and then by row."""

    bounds: np.ndarray  # int64 [relations + 1], of each relation's runs
    rows: np.ndarray  # int32 [runs], in the frontier
    starts: np.ndarray  # int64 [runs], positions among the edges of all relations
    sizes: np.ndarray  # int64 [runs]
    longest: np.ndarray  # int64 [relations], the size of its longest run
    row_bounds: np.ndarray  # int32 [frontier + 1], of each row's entries in `by_row`
    by_row: np.ndarray  # int32 [runs]


def find_runs(
    node_bounds: np.ndarray,
    table: np.ndarray,
    nodes: np.ndarray,
    num_relations: int,
    pool: BufferPool,
) -> FoundRuns:
    """Node v's runs are `table[node_bounds[v]:node_bounds[v + 1]]`: relation, start and size."""
    bounds, longest = np.zeros(num_relations + 1, np.int64), np.zeros(num_relations, np.int64)
    row_bounds = pool.array(len(nodes) + 1, np.int32)
    count = _count(node_bounds, table, nodes, bounds, longest, row_bounds)
    check_batch_nodes(count)
    rows, by_row = pool.array(count, np.int32), pool.array(count, np.int32)
    starts, sizes = pool.array(count, np.int64), pool.array(count, np.int64)
    found = FoundRuns(bounds, rows, starts, sizes, longest, row_bounds, by_row)
    _place(node_bounds, table, nodes, bounds[:-1].copy(), found)
    return found


@kernel
def count_runs(indptr: np.ndarray, counts: np.ndarray) -> None:
    """Add one relation's runs to each node's count."""
    for node in range(len(indptr) - 1):
        counts[node] += indptr[node + 1] > indptr[node]


@kernel
def list_runs(
    indptr: np.ndarray, relation: int, first_edge: int, cursors: np.ndarray, table: np.ndarray
) -> None:
    """Write one relation's runs into the table, at each node's cursor."""
    for node in range(len(indptr) - 1):
        size = indptr[node + 1] - indptr[node]
        if size > 0:
            run = cursors[node]
            table[run, 0], table[run, 1], table[run, 2] = relation, first_edge + indptr[node], size
            cursors[node] += 1


@kernel
def _count(
    node_bounds: np.ndarray,
    table: np.ndarray,
    nodes: np.ndarray,
    bounds: np.ndarray,
    longest: np.ndarray,
    row_bounds: np.ndarray,
) -> int:
    u, last = np.uint64, len(nodes) - 1
    total = row_bounds[0] = 0
    if last >= 0 and (nodes.min() < 0 or nodes.max() >= len(node_bounds) - 1):
        raise IndexError("A node id is outside the graph.")
    for row in range(len(nodes)):
        prefetch(node_bounds, nodes[min(row + 2 * _AHEAD, last)])
        soon = 3 * np.int64(node_bounds[nodes[min(row + _AHEAD, last)]])
        prefetch(table, soon)
        prefetch(table, soon + 16)
        first, stop = node_bounds[nodes[row]], node_bounds[nodes[row] + 1]
        for run in range(u(first), u(stop)):
            relation = u(table[run, 0])
            bounds[relation + u(1)] += 1
            longest[relation] = max(longest[relation], table[run, 2])
        total += stop - first
        row_bounds[row + 1] = total
    for number in range(len(longest)):
        bounds[number + 1] += bounds[number]
    return total


@kernel
def _place(
    node_bounds: np.ndarray,
    table: np.ndarray,
    nodes: np.ndarray,
    cursors: np.ndarray,
    found: FoundRuns,
) -> None:
    u, done = np.uint64, 0
    for row in range(len(nodes)):
        for run in range(u(node_bounds[nodes[row]]), u(node_bounds[nodes[row] + 1])):
            place = u(cursors[u(table[run, 0])])
            cursors[u(table[run, 0])] += 1
            found.rows[place], found.by_row[u(done)] = row, place
            found.starts[place], found.sizes[place] = table[run, 1], table[run, 2]
            done += 1
