"""Which rank owns which nodes in cooperative mode."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.distributed.world import World
from lightning_gnn.graph.graph import Graph
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.bits import chunks
from lightning_gnn.kernels.cpu.buckets import bucket_by_owner

_TOLERANCE = 1.05
_BY_HASH = np.empty(0, np.int64)
_known: WeakKeyDictionary[Graph, dict[int, dict[str, np.ndarray]]] = WeakKeyDictionary()


def owner_bounds(graph: Graph, ranks: int) -> dict[str, np.ndarray]:
    """For each type, the bounds of each rank's run of partitions; empty to own by hash of the id.

    Partitions by hash or range are followed only if they balance the nodes, their edges and the
    training seeds.
    """
    if graph.part:
        return {name: _spread_bounds(graph, name, graph.part.ranks) for name in graph.schema.nodes}
    known = _known.setdefault(graph, {})
    if ranks not in known:
        known[ranks] = {name: _bounds(graph.flow, name, ranks) for name in graph.schema.nodes}
    return known[ranks]


def owned_ids(graph: Graph, name: str, world: World) -> Tensor:
    """This rank's nodes of a type, ascending."""
    bounds = owner_bounds(graph, world.size)[name]
    parts = [np.empty(0, np.int64)]
    for ids in chunks(graph.num_nodes(name)):
        ordered, _, counts = bucket_by_owner(ids, bounds, world.rank, world.size, BufferPool())
        parts.append(ordered[: counts[world.rank]].copy())
    return torch.from_numpy(np.concatenate(parts))


def _bounds(graph: Graph, name: str, ranks: int) -> np.ndarray:
    partitions = np.array(graph.partitions(name))
    if len(partitions) - 1 < ranks:
        return _BY_HASH
    bounds = partitions[np.arange(ranks + 1) * (len(partitions) - 1) // ranks]
    chosen = graph.manifest.get("options", {}).get("partitioner", "hash") not in ("hash", "range")
    if (chosen or graph.manifest.get("assigned")) and (len(partitions) - 1) % ranks == 0:
        return bounds
    return _if_balanced(graph, name, bounds)


def _spread_bounds(graph: Graph, name: str, machines: list[int]) -> np.ndarray:
    """A machine's ranks share its partitions, or its ids where those do not divide evenly."""
    partitions = np.array(graph.partitions(name))
    num_partitions = len(partitions) - 1
    ranks_by_machine = np.bincount(machines)
    bounds = [0]
    for machine, ranks in enumerate(ranks_by_machine):
        first = num_partitions * machine // len(ranks_by_machine)
        last = num_partitions * (machine + 1) // len(ranks_by_machine)
        cuts = np.arange(1, ranks + 1)
        if (last - first) % ranks:
            num_nodes = partitions[last] - partitions[first]
            bounds.extend(partitions[first] + num_nodes * cuts // ranks)
        else:
            bounds.extend(partitions[first + (last - first) * cuts // ranks])
    return np.array(bounds, np.int64)


def _if_balanced(graph: Graph, name: str, bounds: np.ndarray) -> np.ndarray:
    ranks = len(bounds) - 1
    incoming, outgoing = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
    for (src, _, dst), store in graph.edge_stores.items():
        if dst == name:
            incoming += np.diff(store.indptr[bounds])
        if src == name:
            parts = np.split(store.out_degree.numpy(), bounds[1:-1])
            outgoing += [part.sum(dtype=np.int64) for part in parts]
    seeds = np.diff(np.searchsorted(graph.split("train", name).numpy(), bounds))
    loads = (np.diff(bounds), incoming, outgoing, seeds)
    # A hash would not do better than the noise of a fair draw either.
    balanced = all(x.max() <= _TOLERANCE * x.mean() + 2 * np.sqrt(x.mean()) for x in loads)
    return bounds if balanced else _BY_HASH
