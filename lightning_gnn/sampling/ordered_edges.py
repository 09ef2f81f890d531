"""A relation's order by time or weight, for the edges that carry messages."""

import numpy as np

from lightning_gnn.graph.edge_orders import slots_by_position, time_order, weight_order
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import BY_TIME, BY_WEIGHT
from lightning_gnn.kernels.cpu.bits import BitSet
from lightning_gnn.kernels.cpu.edge_order import mark_slots, running_sums
from lightning_gnn.kernels.interface import NO_MASK, EdgeMask


class OrderedEdges:
    """`kept` has the positions that are not held out, or is None for all.

    The dataset's own order serves as it is, but for the running sums of weights: with held-out
    edges, or in the order of time, they are made here and take 8 bytes for each edge.
    """

    def __init__(
        self, graph: Graph, relation: Relation, kept: BitSet | None, by_time: bool, by_weight: bool
    ) -> None:
        self._graph = graph
        self._relation = relation
        self._files = BY_TIME if by_time else BY_WEIGHT
        store = graph.flow.edge_stores[relation]
        self._first, self._last = store.reader.own_rows(store.indices)
        self.order = time_order(graph, relation) if by_time else weight_order(graph, relation)
        self._kept_slots: BitSet | None = None
        table = NO_MASK.kept if kept is None else kept.table

        if by_time and by_weight:
            assert store.weights is not None
            self.order = self.order._replace(weights=store.weights)
        elif kept is None:
            return
        own_positions = self.order.positions[self._first : self._last]
        words = np.zeros(len(store.indices) // 64 + 1, np.int64)
        mark_slots(own_positions, self._first, table, self.order.weights, words)
        self._kept_slots = BitSet(words, len(store.indices))
        if by_weight:
            sums = np.zeros(len(store.indices))
            offsets = store.indptr.clip(self._first, self._last)
            running_sums(offsets, own_positions, store.weights, 0, table, sums[self._first :])
            self.order = self.order._replace(sums=sums)

    @property
    def arrays(self) -> list[np.ndarray]:
        """What a device that samples must hold, besides the graph."""
        if self._kept_slots is None:
            return []
        if len(self.order.sums):
            return [self._kept_slots.table, self.order.sums]
        return [self._kept_slots.table]

    def mask(self, hidden: np.ndarray | None) -> EdgeMask:
        """The slots that may be drawn in a step that hides the edges at some distinct positions."""
        kept = self._kept_slots
        if hidden is None:
            return NO_MASK if kept is None else EdgeMask(kept.table)
        own = hidden[(hidden >= self._first) & (hidden < self._last)] - self._first
        slots = slots_by_position(self._graph, self._relation, self._files)[own]
        slots = np.sort(slots).astype(np.int64) + self._first
        if kept is None:
            return EdgeMask(hidden=slots)
        return EdgeMask(kept.table, kept.ranks(slots[kept.has(slots)]))
