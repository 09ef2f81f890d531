"""Which relations hold another's edges in the opposite direction."""

import numpy as np

from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import EdgeStore

_PROBES = 4096


def reverse_relations(graph: Graph, relation: Relation) -> list[Relation]:
    """The other relations that are declared as its reverse, are named `rev_NAME` as in PyG, or
    consist mostly of its edges reversed.
    """
    name = relation[1]
    declared = graph.schema.edges[relation].reverse
    return [
        other
        for other in graph.schema.edges
        if other != relation
        and other[::2] == relation[::-2]
        and (
            other[1] in (declared, f"rev_{name}")
            or name == f"rev_{other[1]}"
            or _mirrors(graph, relation, other)
        )
    ]


def is_doubled(graph: Graph, relation: Relation) -> bool:
    """Whether most of its edges have a parallel edge."""
    store = graph.edge_stores[relation]
    _, counts = store.find(*_probe(store))
    return 2 * int(np.count_nonzero(counts > 1)) > len(counts)


def _mirrors(graph: Graph, relation: Relation, other: Relation) -> bool:
    """Two tables that were exported apart rarely match exactly, so a majority decides."""
    ours, theirs = graph.edge_stores[relation], graph.edge_stores[other]
    if graph.schema.edges[other].reverse not in (None, other[1]):
        return False  # it is declared as the reverse of a third relation
    dst, src = _probe(theirs)
    _, counts = ours.find(src, dst)
    return 2 * int(np.count_nonzero(counts)) > len(src)


def _probe(store: EdgeStore) -> tuple[np.ndarray, np.ndarray]:
    """The sources and destinations of evenly spaced edges."""
    size = len(store.indices)
    return store.ends(np.unique(np.linspace(0, size - 1, min(size, _PROBES)).astype(np.int64)))
