"""All relations of a graph as one list of edges, so that a node's are found without asking each."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from lightning_gnn.errors import InputError
from lightning_gnn.graph.derived import Create
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.csc import index_dtype
from lightning_gnn.kernels.cpu.runs import count_runs, list_runs

MANY_RELATIONS = 8
# Large relations are not worth a copy: the work on their edges dwarfs the cost of a call for each.
_MOST_EDGES_PER_RELATION = 1 << 22
_known: WeakKeyDictionary[Graph, "MergedRelations | None"] = WeakKeyDictionary()


@dataclass(frozen=True)
class MergedRelations:
    """A run is one node's edges in one relation. Nodes and edges are numbered through all types."""

    numbers: dict[Relation, int]  # as messages flow, and sorted, so grouped by source type
    first_nodes: dict[str, int]
    first_edges: np.ndarray  # by the relation's number, and then the count
    node_bounds: np.ndarray  # of each node's rows in `runs`
    runs: np.ndarray  # [runs, 3]: the relation's number, the first edge, and the size
    indices: np.ndarray  # each edge's source, within its type
    by_source_type: dict[str, range]  # the numbers of the relations that start at each type


def merged_relations(graph: Graph) -> MergedRelations | None:
    """None unless the graph has many small relations, all on this machine."""
    flow = graph.flow
    if flow not in _known:
        stores = flow.edge_stores
        num_edges = sum(len(store.indices) for store in stores.values())
        pays = len(stores) >= MANY_RELATIONS and num_edges <= _MOST_EDGES_PER_RELATION * len(stores)
        _known[flow] = _merge(flow) if pays and not flow.needs_all_ranks else None
    return _known[flow]


def relations_by_source(relations: list[Relation]) -> dict[str, range]:
    """For each type that has any, the places of its relations in a sorted list."""
    places: dict[str, range] = {}
    for number, (source, _, _) in enumerate(relations):
        places[source] = range(places[source].start if source in places else number, number + 1)
    return places


def _merge(flow: Graph) -> MergedRelations:
    relations = sorted(flow.edge_stores)
    stores = [flow.edge_stores[relation] for relation in relations]
    first_edges = np.cumsum([0, *(len(store.indices) for store in stores)])
    counts = [node.count for node in flow.schema.nodes.values()]
    first_nodes = dict(zip(flow.schema.nodes, np.cumsum([0, *counts]).tolist()))

    def fill(create: Create) -> None:
        dtype = index_dtype(first_edges[-1])
        bounds = create("node-bounds", (sum(counts) + 1,), dtype)
        for relation, store in zip(relations, stores):
            count_runs(store.indptr, bounds[1 + first_nodes[relation[2]] :])
        np.cumsum(bounds, out=bounds)
        runs = create("runs", (bounds[-1], 3), dtype)
        indices = create("indices", (first_edges[-1],), index_dtype(max(counts)))
        cursors = bounds.copy()
        for number, (relation, store) in enumerate(zip(relations, stores)):
            if store.indptr[0] or store.indptr[-1] != len(store.indices) or _falls(store.indptr):
                raise InputError(
                    f"The edges of {relation} are damaged: `lightning-gnn inspect` them."
                )
            first = first_edges[number]
            list_runs(store.indptr, number, first, cursors[first_nodes[relation[2]] :], runs)
            indices[first : first_edges[number + 1]] = store.indices

    arrays = flow.derive("merged-relations", fill)
    return MergedRelations(
        {relation: number for number, relation in enumerate(relations)},
        first_nodes,
        first_edges,
        arrays["node-bounds"],
        arrays["runs"],
        arrays["indices"],
        relations_by_source(relations),
    )


def _falls(offsets: np.ndarray) -> bool:
    return bool((offsets[1:] < offsets[:-1]).any())
