"""How a graph's partitions divide it."""

from typing import NamedTuple

import numpy as np

from lightning_gnn.graph.graph import Graph
from lightning_gnn.kernels.cpu.bits import chunks


class Division(NamedTuple):
    """By partition. A part of a spread dataset knows the cut of its own partitions only."""

    nodes: np.ndarray
    edges: np.ndarray  # that it stores
    cut: np.ndarray  # those of them whose other end is elsewhere
    here: range


def divide(graph: Graph) -> Division:
    bounds = {name: np.array(graph.partitions(name)) for name in graph.schema.nodes}
    nodes = np.sum([np.diff(each) for each in bounds.values()], axis=0)
    edges, cut, count = np.zeros_like(nodes), np.zeros_like(nodes), len(nodes)
    machine, machines = (graph.part.machine, graph.part.machines) if graph.part else (0, 1)
    here = range(count * machine // machines, count * (machine + 1) // machines)
    for (src, _, dst), store in graph.flow.edge_stores.items():
        offsets = store.indptr[bounds[dst]].astype(np.int64)
        edges += np.diff(offsets)
        for partition in here if count > 1 else ():
            low, high = bounds[src][partition : partition + 2]
            for part in chunks(offsets[partition + 1] - offsets[partition]):
                sources = store.indices[offsets[partition] + part]
                cut[partition] += np.count_nonzero((sources < low) | (sources >= high))
    return Division(nodes, edges, cut, here)
