"""The labels of the edges that carry messages, as an input for predicting those of others."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gnn.graph.schema import LabelSchema, Relation, Schema
from lightning_gnn.graph.stores import is_labelled
from lightning_gnn.kernels.eager import eager
from lightning_gnn.loading.batch import Batch
from lightning_gnn.loading.segments import reduce_rows


class KnownLabels:
    def __init__(self, schema: Schema, enabled: bool) -> None:
        self.labels = {
            r: edge.label for r, edge in schema.flow.edges.items() if edge.label and enabled
        }
        self._group()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.labels = state["labels"]  # the first release pickled nothing else
        self._group()

    def _group(self) -> None:
        self._sizes: Counter[str] = Counter()
        by_type = defaultdict(list)
        for relation, label in self.labels.items():
            self._sizes[relation[2]] += label.size + 1
            by_type[relation[2]].append(relation)
        # Relations whose columns lie side by side and whose labels are alike are summed together.
        self._runs = [
            list(run)
            for relations in by_type.values()
            for _, run in groupby(relations, lambda r: (self.labels[r].kind, self.labels[r].size))
        ]

    def size(self, pair: Relation) -> int:
        """The columns for both ends together."""
        return self._sizes[pair[0]] + self._sizes[pair[2]]

    @eager
    def of_outputs(self, batch: Batch) -> dict[str, Tensor]:
        """By node type. In cooperative mode this is collective."""
        parts: dict[str, list[Tensor]] = {}
        for run in self._runs:
            parts.setdefault(run[0][2], []).append(_columns(batch, run, self.labels[run[0]]))
        return batch.outputs({t: torch.cat(each, 1) for t, each in parts.items()}) if parts else {}


def _columns(batch: Batch, relations: list[Relation], label: LabelSchema) -> Tensor:
    """For each destination and relation, the log of its labels' count and their mean."""
    by_relation = batch.sampled_structure.blocks[-1].edges
    edges = [by_relation[relation] for relation in relations]
    counts = torch.stack([each.adjacency.indptr for each in edges]).diff().long()
    labels = []
    for number, each in enumerate(edges):
        if each.labels is None:
            counts[number] = 0
        else:
            y = each.labels.read()
            labels.append(y if label.kind == "class" else y.reshape(len(y), label.size))
    owner = torch.repeat_interleave(counts.flatten(), output_size=sum(map(len, labels)))
    rows = torch.zeros(len(owner), label.size + 1, device=owner.device)
    if labels:
        y = torch.cat(labels)
        known = is_labelled(y)
        y = F.one_hot(y.clamp(min=0), label.size) if label.kind == "class" else y.nan_to_num()
        rows[:, 0] = known
        rows[:, 1:] = y * known[:, None]
    sums = reduce_rows(rows, owner, counts.numel(), "sum")
    # One more in the divisor, so that a single edge says less than many.
    count = sums[:, :1] + 1
    columns = torch.cat([count.log(), sums[:, 1:] / count], 1)
    return columns.unflatten(0, counts.shape).transpose(0, 1).flatten(1)
