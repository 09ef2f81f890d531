"""The one sampling loop: from a batch's output nodes, hop by hop, to its input nodes."""

from dataclasses import dataclass

import numpy as np
import torch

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

Ids = dict[str, np.ndarray]


@dataclass(frozen=True)
class Subgraph:
    """A batch's structure. Its features are still lazy."""

    blocks: list[Block]  # outermost hop first
    inputs: dict[str, Nodes]
    output_counts: dict[str, int]  # rows of the last layer
    output_rows: dict[str, torch.Tensor]  # each output's row, for types where a node repeats


class BlockSampler:
    """Runs a sampler over a graph. Holds no state, so threads can share it."""

    def __init__(
        self, graph: Graph, sampler: Sampler, pool: BufferPool, floats: torch.dtype | None
    ) -> None:
        self._graph = graph
        self._draw = sampler.bind(graph)
        self._num_hops = sampler.num_hops
        self._pool = pool
        self._floats = floats

    def sample(self, outputs: Ids, position: tuple[int | str, ...]) -> Subgraph:
        """`outputs` has every node type. `position` names the place in the run, and no rank."""
        frontier, output_rows = {}, {}
        for name, ids in outputs.items():
            frontier[name], (rows,) = compact([ids], self._graph.num_nodes(name), self._pool)
            if len(frontier[name]) < len(ids):
                output_rows[name] = torch.from_numpy(rows).long()
        output_counts = {name: len(ids) for name, ids in frontier.items()}

        blocks: list[Block] = []
        for hop in range(self._num_hops):
            drawn = {
                r: self._draw(hop, r, frontier[r[2]], derive_key(*position, hop, *r), self._pool)
                for r in self._graph.schema.edges
            }
            sources, indices = self._compact(frontier, drawn)
            edges = {r: self._edges(r, drawn[r], indices[r], sources[r[0]]) for r in drawn}
            counts = {name: len(ids) for name, ids in frontier.items()}
            blocks.insert(0, Block(self._graph.schema, self._nodes(sources), counts, edges))
            frontier = sources
        inputs = blocks[0].sources if blocks else self._nodes(frontier)
        return Subgraph(blocks, inputs, output_counts, output_rows)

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
        parts = (positions, None) if store.ids is None else (store.ids, positions)
        ids = Column(*parts, torch.int64)
        return Edges(adjacency, ids, Frame.select(store.features, ids, self._floats))
