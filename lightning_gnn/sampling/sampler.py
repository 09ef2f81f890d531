"""Samplers choose one hop's edges. `sampling.loop` does the rest."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError, check_int
from lightning_gnn.features.column import row_ids
from lightning_gnn.graph.graph import Graph
from lightning_gnn.kernels.cpu.backend import as_pending
from lightning_gnn.kernels.cpu.neighbors import SampledArrays, check_block_edges, sample_neighbors
from lightning_gnn.kernels.cpu.rng import GOLDEN, mix_all
from lightning_gnn.kernels.interface import PendingSample
from lightning_gnn.sampling.request import Draw, HopRequest


class Hop:
    """All edges of one relation that one hop may draw, grouped by the node that they lead to.

    Attributes:
        graph: The graph.
        number: 0 next to the seeds.
        relation: As messages flow.
        nodes: The ids of the nodes to expand.
        dst: For each edge, ascending, its node's position in `nodes`.
        src, edge_ids: For each edge, its neighbour's id and its own, in the graph.
    """

    def __init__(self, graph: Graph, request: HopRequest, edges: SampledArrays) -> None:
        self.graph, self.number, self.relation, self._key = (
            graph,
            request.hop,
            request.relation,
            request.key,
        )
        self.nodes = request.frontier.exact.clone()
        self.dst = torch.from_numpy(np.repeat(np.arange(len(self.nodes)), np.diff(edges.indptr)))
        self.src = torch.from_numpy(edges.neighbors.astype(np.int64))
        ids = (
            edges.positions
            if request.store.ids is None
            else request.store.ids.numpy()[edges.positions]
        )
        self.edge_ids = torch.from_numpy(ids.astype(np.int64))

    def random(self, ids: Tensor) -> Tensor:
        """A float64 in [0, 1) for each id, that depends only on it and on the place in the run."""
        bits = mix_all(self._key + GOLDEN * ids.numpy().astype(np.uint64).ravel())
        return torch.from_numpy((bits >> np.uint64(11)) / 2.0**53).view(ids.shape)

    def top(self, scores: Tensor, count: int) -> Tensor:
        """A mask of each node's `count` edges with the highest scores. Of equals, the first."""
        order = np.lexsort([-scores.double().numpy(), dst := self.dst.numpy()])
        mask = np.empty(len(dst), bool)
        mask[order] = np.arange(len(dst)) - np.searchsorted(dst, dst) < count
        return torch.from_numpy(mask)


class Sampler:
    """Subclass this and write `choose` for a sampler of your own. It runs on the CPU."""

    weighted = False
    temporal: str | None = None

    def __init__(self, num_hops: int) -> None:
        self.num_hops = check_int("num_hops", num_hops, 0)

    def choose(self, hop: Hop) -> Any:
        """Which of the hop's edges to keep: a mask, or their positions, which may repeat.

        Draw with `hop.random` alone, and results depend on no rank, worker or batch size.
        It is called from several threads.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `choose(self, hop)`.")

    def finish(self, batch: Any) -> None:
        """Edit a sampled batch before it is fetched, for instance to add a `Fetch`."""

    def bind(self, graph: Graph) -> Draw:
        """Check the settings against a graph."""
        if self.temporal:
            raise InputError(
                f"{type(self).__name__} sets `temporal`, which only NeighborSampler has."
            )
        return partial(self._draw, graph)

    def gpu_problem(self) -> str | None:
        """Why these settings cannot be sampled on a GPU, or None."""
        return f"{type(self).__name__} has no GPU kernel"

    def __repr__(self) -> str:
        """Ranks compare it."""
        plain = (f"{name}={value!r}" for name, value in vars(self).items() if _is_plain(value))
        return f"{type(self).__name__}({', '.join(plain)})"

    def _draw(self, graph: Graph, request: HopRequest) -> PendingSample:
        csc, nodes = (request.store.indptr, request.store.indices), request.frontier.exact.numpy()
        edges = sample_neighbors(
            *csc, nodes, -1, False, request.key, request.pool, request.edge_mask
        )
        chosen = self.choose(Hop(graph, request, edges)) if len(edges.positions) else []
        try:
            kept = np.sort(row_ids(chosen, len(edges.positions)).numpy())
        except (InputError, RuntimeError, TypeError) as error:
            raise InputError(
                f"{type(self).__name__}.choose gave no choice of edges. {error}"
            ) from None
        check_block_edges(len(kept), -1)
        offsets = np.searchsorted(kept, edges.indptr).astype(np.int32)
        return as_pending(
            SampledArrays(offsets, edges.positions[kept], edges.neighbors[kept], edges.degrees)
        )


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)
