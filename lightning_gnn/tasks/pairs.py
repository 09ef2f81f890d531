"""Seeds that are pairs of nodes, given by the user to be scored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.features.frame import Frame
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import LabelSchema, Relation, Schema
from lightning_gnn.tasks.columns import score_columns
from lightning_gnn.tasks.outputs import Pairs, outputs_for, pair_fields
from lightning_gnn.tasks.seed_set import SeedSet, Step, digest_of
from lightning_gnn.tasks.seeds import Seeds, Target
from lightning_gnn.tasks.task import Task

if TYPE_CHECKING:
    from lightning_gnn.loading.batch import Batch


class PairTask(Task):
    """Stands in for the task that a model was trained on. A seed's id is its pair's position, and
    all of the graph's edges carry messages.
    """

    def __init__(
        self, trained_on: Task, relation: Relation, src: np.ndarray, dst: np.ndarray
    ) -> None:
        self.kind = trained_on.kind
        self.relation = relation
        self.src = src
        self.dst = dst
        self._trained_on = trained_on

    def targets(self, graph: Graph) -> list[Relation]:
        return [self.relation]

    def seeds(self, graph: Graph, split: str) -> SeedSet:
        return _PairSeeds(graph, self)

    def label(self, schema: Schema, target: Target) -> LabelSchema | None:
        return self._trained_on.label(schema, target)

    def export_columns(
        self, batch: Batch, target: Target, scores: Tensor, label: LabelSchema | None
    ) -> dict[str, Any]:
        rows = batch.typed.ids[target]
        return {"row": rows, **end_columns(batch, self.relation), **score_columns(scores, label)}


def end_columns(batch: Batch, relation: Relation) -> dict[str, np.ndarray]:
    """The original ids of the pairs' ends."""
    outputs = batch.typed.outputs
    src_rows, dst_rows = batch.typed.fields["pairs"][relation]
    src_type, _, dst_type = relation
    return {
        "src": batch.graph.original_ids(outputs[src_type][src_rows], src_type),
        "dst": batch.graph.original_ids(outputs[dst_type][dst_rows], dst_type),
    }


class _PairSeeds(SeedSet):
    def __init__(self, graph: Graph, task: PairTask) -> None:
        self._graph = graph
        self._task = task

    def __len__(self) -> int:
        return len(self._task.src)

    def take(self, step: Step) -> Seeds:
        relation, rows = self._task.relation, step.local_positions
        ends = [(relation[0], self._task.src[rows]), (relation[2], self._task.dst[rows])]
        outputs = outputs_for(self._graph, ends)
        pairs = Pairs(torch.stack(outputs.rows), None, torch.from_numpy(np.arange(len(rows))))
        fields = pair_fields({relation: pairs})
        fields["seed_features"] = {relation: Frame({}, len(rows))}
        return Seeds({relation: torch.from_numpy(rows)}, outputs=outputs.ids, fields=fields)

    def digest(self) -> str:
        return digest_of({"src": self._task.src, "dst": self._task.dst})
