"""Min-cut partitioning by METIS, on one machine and with the whole topology in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_gnn.builder.tables.edges import EdgeBuilder
from lightning_gnn.builder.tables.nodes import NodeBuilder
from lightning_gnn.builder.tables.table import known
from lightning_gnn.errors import import_extra
from lightning_gnn.kernels.cpu import balance

_LIMIT = 1.02  # of a load, over its mean
_ROUNDS = 40


def metis_library() -> Any:
    return import_extra("pymetis", "metis", "partitioner=metis")


def assign_by_metis(
    nodes: Mapping[str, NodeBuilder], edges: Sequence[EdgeBuilder], count: int, outward: bool
) -> dict[str, np.ndarray]:
    """By type, each node's partition. It balances each type's nodes, the edges and the seeds."""
    metis = metis_library()
    firsts = dict(zip(nodes, np.cumsum([0, *(node.ids.count for node in nodes.values())])))
    total = sum(node.ids.count for node in nodes.values())
    links, stored = _links(edges, firsts, total, outward)
    loads = np.zeros((total, len(nodes) + 2), np.float32)
    loads[:, -1] = stored
    for i, (name, node) in enumerate(nodes.items()):
        loads[firsts[name] :][: node.ids.count, i] = 1
        for chunk, is_training in node.table.training([]) if node.table.has_split else ():
            loads[firsts[name] + node.table.find(chunk)[0][is_training], -2] = 1
    shares = loads / np.maximum(loads.sum(0, dtype=np.float64) / count, 1)
    owners = np.arange(total) % count
    if total > count and len(links[1]):
        # The library takes one weight for a node, so the loads are evened out singly afterwards.
        weights = 1 + np.rint(shares.sum(1) * 10 * total / count).astype(np.int64)
        graph, options = metis.CSRAdjacency(*links[:2]), metis.Options(seed=0)
        found = metis.part_graph(
            count, graph, vweights=weights, eweights=links[2], recursive=False, options=options
        )
        owners = np.array(found.vertex_part, np.int64)
    totals = np.stack([np.bincount(owners, each, count) for each in shares.T], 1)
    for _ in range(_ROUNDS):
        costs = balance.costs(links, owners, shares, totals, _LIMIT)
        order = np.argsort(costs, kind="stable")[: np.count_nonzero(costs < np.inf)]
        if totals.max() < _LIMIT + 0.005 or not balance.move(
            links, owners, shares, totals, _LIMIT, order
        ):
            break
    parts = np.split(owners.astype(np.int32), list(firsts.values())[1:])
    return dict(zip(nodes, parts))


def _links(
    edges: Sequence[EdgeBuilder], firsts: Mapping[str, Any], total: int, outward: bool
) -> tuple[balance.Links, np.ndarray]:
    """All relations as one simple undirected graph, and the edges that each node will store."""
    pairs, stored = [np.empty(0, np.int64)], np.zeros(total, np.int64)
    for edge in edges:
        both = edge.spec.undirected or edge.spec.reverse
        for chunk in edge.table.spool.chunks(edge.table.id_columns):
            kept = known(numbers := edge.table.find(chunk))
            src, dst = (
                found[kept].astype(np.int64) + firsts[end.type]
                for found, end in zip(numbers, (edge.spec.src, edge.spec.dst))
            )
            for owner in (src, dst) if both else (src if outward else dst,):
                np.add.at(stored, owner, 1)
            src, dst = src[src != dst], dst[src != dst]
            pairs += [src * total + dst, dst * total + src]
    keys, weights = np.unique(np.concatenate(pairs), return_counts=True)
    return (
        np.searchsorted(keys, np.arange(total + 1) * total),
        keys % max(total, 1),
        weights,
    ), stored
