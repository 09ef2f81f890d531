"""Which of a graph's edges carry messages. The graph itself is shared, and never copied."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.bits import BitSet
from lightning_gnn.kernels.interface import OPEN, Screen

Positions = dict[Relation, np.ndarray]


class Messages:
    """All edges but those that are `held_out`, which count in no draw and no degree."""

    def __init__(self, graph: Graph, held_out: Mapping[Relation, BitSet] | None = None) -> None:
        self._graph = graph
        self._kept = {r: ~edges for r, edges in (held_out or {}).items() if len(edges)}
        self.out_degree = {r: store.out_degree for r, store in graph.edge_stores.items()}
        for relation, kept in self._kept.items():
            indices, degree = graph.edge_stores[relation].indices, self.out_degree[relation].numpy()
            degree = degree.copy()
            for positions in (~kept).parts():
                np.subtract.at(degree, indices[positions], degree.dtype.type(1))
            self.out_degree[relation] = torch.from_numpy(degree)

    @property
    def arrays(self) -> list[Tensor]:
        """What a device that samples must hold, besides the graph."""
        tables = [torch.from_numpy(kept.table) for kept in self._kept.values()]
        return tables + [self.out_degree[relation] for relation in self._kept]

    def kept(self, relation: Relation) -> np.ndarray:
        """As `Screen.kept`."""
        return self._kept[relation].table if relation in self._kept else OPEN.kept

    def in_degree(self, relation: Relation) -> np.ndarray:
        indptr, kept = self._graph.edge_stores[relation].indptr, self._kept.get(relation)
        return np.diff(indptr if kept is None else kept.ranks(indptr))

    def without(self, hidden: Positions) -> tuple[dict[Relation, Screen], dict[Relation, Tensor]]:
        """One step's screens, and the sorted sources of the edges that only this step hides."""
        screens = {r: Screen(self.kept(r)) for r in self._graph.schema.edges}
        sources = {}
        for relation, positions in hidden.items():
            positions = ranks = np.unique(positions)
            if (kept := self._kept.get(relation)) is not None:
                positions = positions[kept.has(positions)]
                ranks = kept.ranks(positions)
            screens[relation] = Screen(self.kept(relation), ranks)
            indices = self._graph.edge_stores[relation].indices
            sources[relation] = torch.from_numpy(np.sort(indices[positions]).astype(np.int64))
        return screens, sources
