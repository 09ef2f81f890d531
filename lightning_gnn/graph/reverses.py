"""Which relations hold another's edges in the opposite direction."""

import numpy as np

from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation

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


def _mirrors(graph: Graph, relation: Relation, other: Relation) -> bool:
    """Two tables that were exported apart rarely match exactly, so a majority decides."""
    ours, theirs = graph.edge_stores[relation], graph.edge_stores[other]
    if graph.schema.edges[other].reverse not in (None, other[1]):
        return False  # it is declared as the reverse of a third relation
    size = len(theirs.indices)
    probes = np.unique(np.linspace(0, size - 1, min(size, _PROBES)).astype(np.int64))
    dst, src = theirs.ends(probes)
    _, counts = ours.find(src, dst)
    return 2 * int(np.count_nonzero(counts)) > len(src)
