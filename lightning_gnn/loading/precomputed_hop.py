"""Adding the precomputed outermost block to a sampled batch, and prefetching its aggregates."""

import threading
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.features.column import Column, in_place
from lightning_gnn.features.store import Storage
from lightning_gnn.features.watched import WatchedColumn
from lightning_gnn.graph.aggregates import Aggregates
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.loading.settings import LoaderPlan
from lightning_gnn.placement.placed import PlacedGraph
from lightning_gnn.sampling import precompute_rules as rules
from lightning_gnn.sampling.adjacency import Adjacency
from lightning_gnn.sampling.block import Edges, Nodes
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.sampling.precomputed import (
    Aggregate,
    AggregateReader,
    PrecomputedAdjacency,
    PrecomputedBlock,
    PrecomputedEdges,
    StoredInputs,
)
from lightning_gnn.sampling.self_loops import BlockLoops
from lightning_gnn.sampling.structure import BatchStructure
from lightning_gnn.tasks.seeds import Seeds

_NO_NODES = np.empty(0, np.int64)
_tiers_lock = threading.Lock()


class PrecomputedHop:
    """For one pass. Threads can share it."""

    def __init__(
        self, plan: LoaderPlan, aggregates: Aggregates, messages: MessageGraph, placed: PlacedGraph
    ) -> None:
        rules.check_messages(messages, plan.graph.schema)
        self._graph = plan.graph.flow
        self._aggregates = aggregates
        self._messages = messages
        self._triton = placed.triton
        self._relations = set(rules.last_relations(plan.sampler, plan.graph.schema))
        self._has_transforms = bool(
            plan.transforms.before_with(plan.sampler) or plan.transforms.after
        )
        self._reader = AggregateReader(aggregates, partial(_locate, plan.graph, placed))
        self._in_degrees = {r: aggregates.in_degree(r) for r in self._graph.edge_stores}
        self._locate_topology = placed.locate if placed.kernels else in_place
        if placed.store and placed.kernels:
            placed.store.adopt(list(self._in_degrees.values()))

    @property
    def shared(self) -> list[Any]:
        """What a worker's batches refer to, and must not copy."""
        return [self._reader, *self._in_degrees.values()]

    def add_block(self, structure: BatchStructure, seeds: Seeds) -> BatchStructure:
        """`structure` has the sampled hops. Its input nodes are the new block's destinations."""
        rules.check_hidden(seeds.hidden)
        self._aggregates.check_current()
        nodes, schema = structure.inputs, self._graph.schema
        inputs = {}
        for name in {relation[0] for relation in self._relations}:
            is_featureless = not schema.feature_size(name)
            if not is_featureless:
                features = nodes[name].features
                features["x"] = WatchedColumn(features.column("x"), self._has_transforms)
            inputs[name] = StoredInputs(name, nodes[name], is_featureless)
        edges = {r: self._edges(r, nodes, inputs) for r in self._graph.edge_stores}
        counts = {name: len(each.ids) for name, each in nodes.items()}
        block = PrecomputedBlock(schema, nodes, counts, edges, None)
        return replace(structure, blocks=[block, *structure.blocks])

    def columns(self, structure: BatchStructure) -> list[Column]:
        """The batch's aggregates that the model is known to read."""
        block = structure.blocks[0]
        assert isinstance(block, PrecomputedBlock)
        by_relation = {aggregate.relation: aggregate for aggregate in block.aggregates()}
        wanted = self._aggregates.wanted
        return [by_relation[r].column(kind) for r, kind in wanted if r in by_relation]

    def _edges(
        self, relation: Relation, nodes: dict[str, Nodes], inputs: dict[str, StoredInputs]
    ) -> Edges:
        src_ids, dst_ids = nodes[relation[0]].ids, nodes[relation[2]].ids
        src_degree = Column(self._locate_topology(self._messages.out_degree[relation]), src_ids)
        dst_degree = Column(self._locate_topology(self._in_degrees[relation]), dst_ids, torch.int64)
        same_type = relation[0] == relation[2]
        loops = None
        if same_type:
            loops = BlockLoops(self._messages.loop_tables[relation], src_ids, _NO_NODES)
        if relation in self._relations:
            aggregate = Aggregate(relation, dst_ids, inputs[relation[0]], self._reader)
            return PrecomputedEdges(PrecomputedAdjacency(aggregate, src_degree, dst_degree, loops))

        adjacency = Adjacency(
            dst_ids.new_zeros(len(dst_ids) + 1, dtype=torch.int32),
            dst_ids.new_zeros(0, dtype=torch.int32),
            num_src=len(src_ids),
            same_type=same_type,
            src_degree=src_degree,
            dst_degree=dst_degree,
            triton=self._triton,
            loops=loops,
        )
        store, no_ids = self._graph.edge_stores[relation], torch.empty(0, dtype=torch.int64)
        return Edges(
            adjacency,
            Column(no_ids),
            store.inputs(None).at(no_ids),
            labels=_no_rows(store.label),
            times=_no_rows(store.time),
            weights=_no_rows(store.weight),
        )


def _no_rows(array: Tensor | None) -> Column | None:
    return None if array is None else Column(array[:0])


def _locate(graph: Graph, placed: PlacedGraph, array: Storage) -> Storage:
    """An aggregate that the placement did not know of joins the features on disk at once."""
    tiers = placed.tiers
    with _tiers_lock:
        if tiers.disks and tiers.locate(array) is array:
            tiers.read_from_disk([array], graph.file_of)
    return placed.locate(array)
