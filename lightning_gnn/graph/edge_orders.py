"""The indexes of temporal and weighted sampling: each node's edges by time, and by weight.

A build stores them. For another graph they are made when first needed, by the same code.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from lightning_gnn.graph.derived import Create
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import BY_TIME, BY_WEIGHT, OrderFiles, invert
from lightning_gnn.graph.window import window
from lightning_gnn.kernels.cpu.edge_order import read_ahead, running_sums, sort_edges
from lightning_gnn.kernels.interface import NO_MASK, EdgeOrder

_PART_EDGES = 1 << 20


class OwnEdges(NamedTuple):
    """The edges of a relation that this machine holds, and the values to order them by."""

    indptr: np.ndarray  # of all nodes
    first: int  # the position of the first edge here
    sources: np.ndarray  # from that position
    values: np.ndarray  # likewise, or by source
    by_source: bool = False


def order_dtypes(files: OrderFiles, indptr: np.ndarray) -> dict[str, np.dtype]:
    key_dtype = np.dtype(np.int64 if files is BY_TIME else np.float64)
    return {files.positions: indptr.dtype, files.keys: key_dtype}


def order_in_parts(
    files: OrderFiles, edges: OwnEdges, part_edges: int, zeros: Callable[..., np.ndarray]
) -> Iterator[dict[str, np.ndarray]]:
    """An order's arrays, for about `part_edges` at a time. `zeros` allocates, for a hub too."""
    indptr, first = edges.indptr, edges.first
    start, end = first, first + len(edges.sources)
    while start < end:
        # In the offsets' own dtype, or NumPy would convert them all for each search.
        limits = np.array([start, min(start + part_edges, end)], indptr.dtype)
        low, high = np.searchsorted(indptr, limits, "right") - 1
        offsets = indptr[low : max(high, low + 1) + 1]
        part = slice(start - first, int(offsets[-1]) - first)
        count = part.stop - part.start
        keys, positions = zeros(count, np.int64), zeros(count, indptr.dtype)
        if edges.by_source:
            read_ahead(edges.values, edges.sources[part], keys)
        elif files is BY_WEIGHT:
            keys[:] = edges.values[part].view(np.int32)  # floats from 0 ascend with their bits
        else:
            keys[:] = edges.values[part]
        sort_edges(offsets, keys, positions, zeros((2, count), np.int64))
        if files is BY_WEIGHT:
            keys = keys.view(np.float64)
            running_sums(offsets, positions, edges.values, first, NO_MASK.kept, keys)
        yield {files.positions: positions, files.keys: keys}
        start += count


def has_times(graph: Graph, relation: Relation) -> bool:
    """Whether a relation of `graph.flow` has edges with a time, their own or their sources'."""
    store = graph.flow.edge_stores[relation]
    is_timed = store.time is not None or graph.node_stores[relation[0]].time is not None
    return is_timed and len(store.indices) > 0


def has_weights(graph: Graph, relation: Relation) -> bool:
    store = graph.flow.edge_stores[relation]
    return store.weight is not None and len(store.indices) > 0


def time_order(graph: Graph, relation: Relation) -> EdgeOrder:
    """Of a relation of `graph.flow`. On a spread dataset that lacks it, this is collective."""
    positions, times = _order(graph.flow, relation, BY_TIME)
    return EdgeOrder(positions, times=times)


def weight_order(graph: Graph, relation: Relation) -> EdgeOrder:
    positions, sums = _order(graph.flow, relation, BY_WEIGHT)
    return EdgeOrder(positions, sums=sums)


def slots_by_position(graph: Graph, relation: Relation, files: OrderFiles) -> np.ndarray:
    """The inverse of an order, for this machine's edges and from the first of them."""
    flow = graph.flow
    store = flow.edge_stores[relation]
    first, last = store.reader.own_rows(store.indices)
    positions = _order(flow, relation, files)[0][first:last]

    def fill(create: Create) -> None:
        invert(positions, create("slots", positions.shape, positions.dtype), first)

    return flow.derive(f"{_name(flow, relation, files)}-inverse", fill)["slots"]


def _order(flow: Graph, relation: Relation, files: OrderFiles) -> tuple[np.ndarray, np.ndarray]:
    store = flow.edge_stores[relation]
    if files.positions not in store.orders:
        store.orders = {**store.orders, **_derive(flow, relation, files)}
    return store.orders[files.positions], store.orders[files.keys]


def _derive(flow: Graph, relation: Relation, files: OrderFiles) -> dict[str, np.ndarray]:
    store = flow.edge_stores[relation]
    first, last = store.reader.own_rows(store.indices)
    source_times = None
    if files is BY_TIME and store.time is None:
        # Outside `fill`, which not every rank runs.
        nodes = flow.node_stores[relation[0]]
        assert nodes.time is not None
        source_times = nodes.whole(nodes.time).numpy()

    def fill(create: Create) -> None:
        sources = store.indices[first:last]
        if source_times is None:
            values = store.times if files is BY_TIME else store.weights
            assert values is not None
            edges = OwnEdges(store.indptr, first, sources, values[first:last])
        else:
            edges = OwnEdges(store.indptr, first, sources, source_times, by_source=True)
        dtypes = order_dtypes(files, store.indptr)
        arrays = {name: create(name, sources.shape, dtype) for name, dtype in dtypes.items()}
        done = 0
        for part in order_in_parts(files, edges, _PART_EDGES, np.zeros):
            for name, rows in part.items():
                arrays[name][done : done + len(rows)] = rows
            done += len(part[files.keys])

    arrays = flow.derive(_name(flow, relation, files), fill)
    return {name: _in_place(flow, rows, first, len(store.indices)) for name, rows in arrays.items()}


def _in_place(flow: Graph, rows: np.ndarray, first: int, total: int) -> np.ndarray:
    """This machine's rows at their place in the whole."""
    if len(rows) == total:
        return rows
    path = flow.file_of(torch.from_numpy(rows))
    if path and len(rows):
        return window(path, rows, first, total)
    whole = np.zeros(total, rows.dtype)  # pages that are never written take no memory
    whole[first : first + len(rows)] = rows
    return whole


def _name(flow: Graph, relation: Relation, files: OrderFiles) -> str:
    return f"{files.positions}-{list(flow.edge_stores).index(relation)}"
