"""The one sampling loop: from a batch's output nodes, hop by hop, to its input nodes."""

from dataclasses import dataclass

import numpy as np
import torch

from lightning_gnn.distributed.routing import Ids, Route, Router
from lightning_gnn.features.frame import Column, Frame
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.compact import compact
from lightning_gnn.kernels.cpu.draws import derive_key
from lightning_gnn.kernels.cpu.neighbors import Drawn
from lightning_gnn.sampling.adjacency import Adjacency
from lightning_gnn.sampling.block import Block, Edges, Nodes
from lightning_gnn.sampling.sampler import Sampler


@dataclass(frozen=True)
class Subgraph:
    """A batch's structure. Its features are still lazy."""

    blocks: list[Block]  # outermost hop first
    inputs: dict[str, Nodes]
    output_counts: dict[str, int]  # rows of the last layer
    output_route: Route | None  # in cooperative mode, from those rows to this rank's outputs
    output_rows: dict[str, torch.Tensor]  # each output's row after that, unless they are in order


class BlockSampler:
    """Runs a sampler over a graph. Holds no state, so threads can share it."""

    def __init__(
        self,
        graph: Graph,
        sampler: Sampler,
        router: Router,
        pool: BufferPool,
        floats: torch.dtype | None,
    ) -> None:
        self._router = router
        self._graph = graph
        self._draw = sampler.bind(graph)
        self._num_hops = sampler.num_hops
        self._pool = pool
        self._floats = floats

    def sample(self, outputs: Ids, position: tuple[int | str, ...]) -> Subgraph:
        """`outputs` has every node type. `position` names the place in the run, and no rank.

        In cooperative mode this is collective, and the frontier is what this rank owns.
        """
        distinct, rows = {}, {}
        for name, ids in outputs.items():
            distinct[name], (rows[name],) = compact([ids], self._graph.num_nodes(name), self._pool)
        last = self._router.route(distinct, _tag(*position))
        output_rows = {
            name: torch.from_numpy(self._reorder(rows[name], last.places.get(name))).long()
            for name in outputs
            if last.places or len(distinct[name]) < len(outputs[name])
        }

        frontier = last.owned
        blocks: list[Block] = []
        for hop in range(self._num_hops):
            drawn = {
                r: self._draw(hop, r, frontier[r[2]], derive_key(*position, hop, *r), self._pool)
                for r in self._graph.schema.edges
            }
            sources, indices = self._compact(frontier, drawn)
            routed = self._router.route(sources, _tag(*position, hop))
            edges = {}
            for r in drawn:
                local = self._reorder(indices[r], routed.places.get(r[0]))
                edges[r] = self._edges(r, drawn[r], local, routed.wanted[r[0]])
            nodes = self._nodes(routed.wanted)
            blocks.insert(
                0, Block(self._graph.schema, nodes, _counts(frontier), edges, routed.route)
            )
            frontier = routed.owned
        inputs = blocks[0].sources if blocks and not last.route else self._nodes(frontier)
        return Subgraph(blocks, inputs, _counts(last.owned), last.route, output_rows)

    def _reorder(self, positions: np.ndarray, places: np.ndarray | None) -> np.ndarray:
        if places is None:
            return positions
        column = Column(torch.from_numpy(places), torch.from_numpy(positions))
        return column.read(self._pool.tensor).numpy()

    def _compact(
        self, frontier: Ids, drawn: dict[Relation, Drawn]
    ) -> tuple[Ids, dict[Relation, np.ndarray]]:
        """Each type's distinct sources, frontier first, and each edge's position among them."""
        sources: Ids = {}
        indices: dict[Relation, np.ndarray] = {}
        for name, ids in frontier.items():
            relations = [relation for relation in drawn if relation[0] == name]
            parts = [ids, *(drawn[relation].neighbors for relation in relations)]
            sources[name], local = compact(parts, self._graph.num_nodes(name), self._pool)
            indices.update(zip(relations, local[1:]))
        return sources, indices

    def _nodes(self, ids: Ids) -> dict[str, Nodes]:
        nodes = {}
        for name, store in self._graph.node_stores.items():
            index = torch.from_numpy(ids[name])
            nodes[name] = Nodes(index, Frame.select(store.features, index, self._floats))
        return nodes

    def _edges(
        self, relation: Relation, drawn: Drawn, indices: np.ndarray, sources: np.ndarray
    ) -> Edges:
        store = self._graph.edge_stores[relation]
        adjacency = Adjacency(
            torch.from_numpy(drawn.indptr),
            torch.from_numpy(indices),
            num_src=len(sources),
            same_type=relation[0] == relation[2],
            src_degree=Column(store.out_degree, torch.from_numpy(sources)),
            dst_degree=Column(torch.from_numpy(drawn.degrees)),
        )
        positions = torch.from_numpy(drawn.positions)
        storage, index = (positions, None) if store.ids is None else (store.ids, positions)
        ids = Column(storage, index, torch.int64)
        return Edges(adjacency, ids, Frame.select(store.features, ids, self._floats))


def _counts(ids: Ids) -> dict[str, int]:
    return {name: len(values) for name, values in ids.items()}


def _tag(*position: int | str) -> int:
    return int(derive_key("route", *position)) >> 1
