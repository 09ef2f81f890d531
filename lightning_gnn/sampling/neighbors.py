"""The edges that a sampler has drawn for some nodes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.features.column import row_ids
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import EdgeStore
from lightning_gnn.kernels.cpu.backend import as_pending
from lightning_gnn.kernels.cpu.neighbors import SampledArrays, check_block_edges
from lightning_gnn.kernels.cpu.rng import derive_key
from lightning_gnn.kernels.interface import Ids, PendingSample, SampledEdges
from lightning_gnn.sampling.node_set import NodeSet, branch, require_host, rows_of


class Neighbors:
    """Edges of one relation that lead to some nodes, grouped by those nodes.

    `SamplingContext.neighbors` returns them. `len(neighbors)` counts the edges.

    Attributes:
        nodes: The nodes that the edges lead to.
        relation: As messages flow.

    Example:
        >>> class Newest(lg.Sampler):
        ...     def sample(self, seeds, context):
        ...         found = context.neighbors(seeds["node"], context.relations[0])
        ...         newest = found.select(found.top(found.edge_ids, 3))
        ...         return context.induced_subgraph([newest.sources])
    """

    def __init__(
        self, nodes: NodeSet, relation: Relation, store: EdgeStore, pending: PendingSample
    ) -> None:
        self.nodes = nodes
        self.relation = relation
        self.pending = pending
        self._store = store
        self._edges: SampledEdges | None = None

    @property
    def edges(self) -> SampledEdges:
        """The kernels' own arrays. On a GPU, this waits for their size unless that is known."""
        if self._edges is None:
            self.nodes.kernels.resolve([self.nodes.rows, self.pending])
            self._edges = self.pending.finish(len(self.pending))
        return self._edges

    @property
    def src(self) -> Tensor:
        """For each edge, the neighbour's id in the graph, int64."""
        return torch.from_numpy(self._arrays().neighbors.astype(np.int64))

    @property
    def dst(self) -> Tensor:
        """For each edge, the row of `nodes` that it leads to, int64 and ascending."""
        counts = np.diff(self._arrays().indptr)
        return torch.from_numpy(np.repeat(np.arange(len(counts)), counts))

    @property
    def edge_ids(self) -> Tensor:
        """For each edge, its id in the graph, int64."""
        ids = self._arrays().positions
        if self._store.ids is not None:
            ids = self._store.ids.numpy()[ids]
        return torch.from_numpy(ids.astype(np.int64))

    @property
    def sources(self) -> NodeSet:
        """The neighbours, a row for each edge. Each has the seed and the cut-off of its node."""
        nodes = self.nodes
        dst = self.dst.numpy()
        streams = None
        if nodes.streams is not None:
            sibling_numbers = np.arange(len(dst)) - self._arrays().indptr[dst]
            streams = branch(nodes.streams[dst] + derive_key(*self.relation), sibling_numbers)
        seed = rows_of(nodes.seed, dst)
        times = rows_of(nodes.times, dst)
        return NodeSet(self.relation[0], nodes.kernels, Ids.of(self.src), seed, times, streams)

    def top(self, scores: Tensor, count: int) -> Tensor:
        """Mark each node's best edges.

        Args:
            scores: A number for each edge. Of equal ones, the first wins.
            count: How many to mark for each node, at most.

        Returns:
            A boolean for each edge, as `select` takes.
        """
        dst = self.dst.numpy()
        order = np.lexsort([-scores.double().numpy(), dst])
        ranks = np.arange(len(dst)) - np.searchsorted(dst, dst)
        mask = np.empty(len(dst), bool)
        mask[order] = ranks < count
        return torch.from_numpy(mask)

    def select(self, edges: Any) -> Neighbors:
        """Keep some of the edges.

        Args:
            edges: A mask, or positions among these edges, which may repeat.

        Returns:
            Those edges, still grouped by the same `nodes`.
        """
        arrays = self._arrays()
        kept = np.sort(row_ids(edges, len(arrays.positions)).numpy())
        check_block_edges(len(kept), -1)
        indptr = np.searchsorted(kept, arrays.indptr).astype(np.int32)
        chosen = SampledArrays(
            indptr, arrays.positions[kept], arrays.neighbors[kept], arrays.degrees
        )
        return Neighbors(self.nodes, self.relation, self._store, as_pending(chosen))

    def __len__(self) -> int:
        return len(self.edges.positions)

    def __repr__(self) -> str:
        return f"Neighbors({len(self)} edges of {self.relation} into {len(self.nodes)} nodes)"

    def _arrays(self) -> SampledArrays:
        require_host(self.nodes.kernels, "Looking at sampled edges")
        return SampledArrays(*(tensor.numpy() for tensor in self.edges))
