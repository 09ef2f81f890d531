"""What a task gives for one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.features.column import Column, Move
from lightning_gnn.features.frame import Frame
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.shard import ShardRows
from lightning_gnn.graph.stores import Store
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.compact import compact
from lightning_gnn.sampling.message_graph import Positions

GRAPHS = ("graphs",)  # the target of a graph task; no node type or relation can equal it


class Pairs(NamedTuple):
    """Pairs of one relation."""

    rows: Tensor  # int64 [2, pairs]: in the outputs of the source's and the destination's type
    labels: Tensor | None
    seed: Tensor  # int64: each pair's position among this relation's seeds


class Candidates(NamedTuple):
    anchors: Tensor  # int64: each seed's row in the outputs of its type
    rows: Tensor  # int64: distinct rows in the outputs of the destination's type
    negative: Tensor  # bool [anchors, candidates]


@dataclass(frozen=True)
class Seeds:
    """One rank's seeds for one step, by target."""

    ids: dict[Any, Tensor]
    labels: dict[Any, Tensor]
    outputs: dict[str, Tensor]  # by node type, all present: the nodes that need a row
    features: dict[Any, Frame] = field(default_factory=dict)
    pairs: dict[Relation, Pairs] = field(default_factory=dict)
    candidates: Candidates | None = None
    graph_index: dict[str, Tensor] = field(default_factory=dict)  # each output's seed
    hidden: Positions = field(default_factory=dict)  # edges that no hop of any rank may hold
    times: dict[str, np.ndarray] = field(default_factory=dict)  # each output's cut-off, if temporal
    pooled: frozenset[Relation] = frozenset()  # whose negatives are one pool for all positives

    def moved(self, move: Move) -> Seeds:
        def send(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
            return {key: move.send(tensor) for key, tensor in tensors.items()}

        def send_all(parts: Any) -> Any:
            return type(parts)(*(None if part is None else move.send(part) for part in parts))

        return replace(
            self,
            ids=send(self.ids),
            labels=send(self.labels),
            outputs=send(self.outputs),
            features={key: frame.moved(move) for key, frame in self.features.items()},
            pairs={relation: send_all(pairs) for relation, pairs in self.pairs.items()},
            candidates=self.candidates and send_all(self.candidates),
            graph_index=send(self.graph_index),
        )


def labels_of(stores: Mapping[Any, Store], ids: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    labels = {key: stores[key].label for key in ids}
    return {key: stores[key].take(y, ids[key]) for key, y in labels.items() if y is not None}


def features_of(
    stores: Mapping[Any, Store], ids: Mapping[Any, Tensor], float_dtype: torch.dtype | None
) -> dict[Any, Frame]:
    """Read at once, as there is only a row for each seed."""
    frames = {key: stores[key].inputs(float_dtype).at(ids[key]) for key in ids}
    for key, frame in frames.items():
        for name, column in frame.columns.items():
            if isinstance(held := column.storage, ShardRows):
                rows = held.fetch(ids[key].numpy())
                frame[name] = Column(rows, dtype=column.dtype, scale=column.scale)
            frame.column(name).read()
    return frames


def timed_outputs(
    graph: Graph, wanted: Sequence[tuple[str, np.ndarray]], times: Sequence[np.ndarray]
) -> tuple[dict[str, Tensor], list[Tensor], dict[str, np.ndarray]]:
    """As `distinct_outputs`, and their times. Given any, each entry has a row of its own."""
    if not times:
        return *distinct_outputs(graph, wanted), {}
    outputs = {name: np.empty(0, np.int64) for name in graph.schema.nodes}
    cutoffs, rows = dict(outputs), []
    for (name, ids), when in zip(wanted, times):
        rows.append(torch.from_numpy(len(outputs[name]) + np.arange(len(ids))))
        outputs[name], cutoffs[name] = np.append(outputs[name], ids), np.append(cutoffs[name], when)
    return {name: torch.from_numpy(ids) for name, ids in outputs.items()}, rows, cutoffs


def distinct_outputs(
    graph: Graph, wanted: Sequence[tuple[str, np.ndarray]]
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """From (node type, ids) in turn: each type's distinct nodes, and each entry's rows in them."""
    outputs, pool = {}, BufferPool()
    rows: dict[int, Tensor] = {}
    for name, node in graph.schema.nodes.items():
        places = [i for i, (kind, _) in enumerate(wanted) if kind == name]
        unique, local = compact([wanted[i][1] for i in places], node.count, pool)
        outputs[name] = torch.from_numpy(unique)
        rows |= {i: torch.from_numpy(part.astype(np.int64)) for i, part in zip(places, local)}
    return outputs, [rows[i] for i in range(len(wanted))]
