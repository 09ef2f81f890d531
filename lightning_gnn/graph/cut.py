"""How a graph's partitions divide it."""

from typing import NamedTuple

import numpy as np

from lightning_gnn.graph.graph import Graph
from lightning_gnn.kernels.cpu.bits import chunks


class Division(NamedTuple):
    """Counts by partition. A shard of a spread dataset knows the cut of its own partitions only."""

    nodes: np.ndarray
    edges: np.ndarray  # that the partition stores
    cut: np.ndarray  # those of its edges whose other end is in another partition
    here: range  # the partitions on this machine


def divide(graph: Graph) -> Division:
    """Count each partition's nodes, edges and cut edges."""
    bounds = {name: np.array(graph.partitions(name)) for name in graph.schema.nodes}
    nodes = np.sum([np.diff(each) for each in bounds.values()], axis=0)
    edges, cut = np.zeros_like(nodes), np.zeros_like(nodes)
    count = len(nodes)
    here = range(count)
    if graph.part:
        machine, machines = graph.part.machine, graph.part.machines
        here = range(count * machine // machines, count * (machine + 1) // machines)
    for (src, _, dst), store in graph.flow.edge_stores.items():
        offsets = store.indptr[bounds[dst]].astype(np.int64)
        edges += np.diff(offsets)
        if count == 1:
            continue
        for partition in here:
            low, high = bounds[src][partition : partition + 2]
            for chunk in chunks(offsets[partition + 1] - offsets[partition]):
                sources = store.indices[offsets[partition] + chunk]
                cut[partition] += np.count_nonzero((sources < low) | (sources >= high))
    return Division(nodes, edges, cut, here)
