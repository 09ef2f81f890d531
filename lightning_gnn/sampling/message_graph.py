"""Which of a graph's edges carry messages. The graph itself is shared, and never copied."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.bits import BitSet
from lightning_gnn.kernels.interface import NO_MASK, EdgeMask

Positions = dict[Relation, np.ndarray]


class MessageGraph:
    """All edges but those that are `held_out`, which count in no draw and no degree.

    It takes the user's relations and positions, and gives samplers those of `graph.flow`.
    """

    def __init__(self, graph: Graph, held_out: Mapping[Relation, BitSet] | None = None) -> None:
        self._graph, stores = graph, graph.flow.edge_stores
        self._kept = {r: ~edges for r, edges in (held_out or {}).items() if len(edges)}
        self._flowing: dict[Relation, BitSet] = {}
        self.out_degree = {r: store.out_degree for r, store in stores.items()}
        for relation, kept in self._kept.items():
            along = graph.schema.flowing(relation)
            if graph.flow is not graph:
                parts = (self._along(relation, part) for part in (~kept).parts())
                kept = ~BitSet.of(parts, kept.size)
            degree = self.out_degree[along].numpy().copy()
            for positions in (~kept).parts():
                np.subtract.at(degree, stores[along].sources(positions), degree.dtype.type(1))
            self._flowing[along], self.out_degree[along] = kept, torch.from_numpy(degree)

    @property
    def arrays(self) -> list[Tensor]:
        """What a device that samples must hold, besides the graph."""
        tables = [torch.from_numpy(kept.table) for kept in self._flowing.values()]
        return tables + [self.out_degree[relation] for relation in self._flowing]

    def kept(self, relation: Relation) -> np.ndarray:
        """As `EdgeMask.kept`."""
        return self._kept[relation].table if relation in self._kept else NO_MASK.kept

    def in_degree(self, relation: Relation) -> np.ndarray:
        indptr, kept = self._graph.edge_stores[relation].indptr, self._kept.get(relation)
        return np.diff(indptr if kept is None else kept.ranks(indptr))

    def without(self, hidden: Positions) -> tuple[dict[Relation, EdgeMask], dict[Relation, Tensor]]:
        """One step's screens, and the sorted sources of the edges that only this step hides."""
        stores, sources = self._graph.flow.edge_stores, {}
        edge_masks = dict.fromkeys(stores, NO_MASK) | {
            r: EdgeMask(v.table) for r, v in self._flowing.items()
        }
        for relation, positions in hidden.items():
            along = self._graph.schema.flowing(relation)
            positions = ranks = np.unique(self._along(relation, positions))
            if (kept := self._flowing.get(along)) is not None:
                positions = positions[kept.has(positions)]
                ranks = kept.ranks(positions)
            edge_masks[along] = edge_masks[along]._replace(hidden=ranks)
            lost = np.sort(stores[along].sources(positions)).astype(np.int64)
            sources[along] = torch.from_numpy(lost)
        return edge_masks, sources

    def _along(self, relation: Relation, positions: np.ndarray) -> np.ndarray:
        store = self._graph.edge_stores[relation]
        return (
            store.transposed.positions_of(store.ids_at(positions))
            if store.transposed
            else positions
        )
