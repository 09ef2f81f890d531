"""The labels of the edges that carry messages, as an input for predicting those of others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gnn.graph.schema import Relation, Schema
from lightning_gnn.graph.stores import is_labelled
from lightning_gnn.kernels.eager import eager
from lightning_gnn.loading.batch import Batch
from lightning_gnn.loading.segments import reduce_rows


class KnownLabels:
    def __init__(self, schema: Schema, enabled: bool) -> None:
        self.labels = {
            r: edge.label for r, edge in schema.flow.edges.items() if edge.label and enabled
        }

    def size(self, pair: Relation) -> int:
        """The columns for both ends together."""
        size = 0
        for end in (pair[0], pair[2]):
            size += sum(label.size + 1 for r, label in self.labels.items() if r[2] == end)
        return size

    @eager
    def of_outputs(self, batch: Batch) -> dict[str, Tensor]:
        """By node type. In cooperative mode this is collective."""
        parts: dict[str, list[Tensor]] = {}
        for relation, label in self.labels.items():
            edges = batch.sampled_structure.blocks[-1].edges[relation]
            owner = edges.adjacency.destinations()
            rows = torch.zeros(len(owner), label.size + 1, device=owner.device)
            if edges.labels is not None:
                y = edges.labels.read()
                known = is_labelled(y)
                is_class = label.kind == "class"
                y = F.one_hot(y.clamp(min=0), label.size) if is_class else y.nan_to_num()
                rows[:, 0] = known
                rows[:, 1:] = y.reshape(len(y), label.size) * known[:, None]
            sums = reduce_rows(rows, owner, edges.adjacency.num_dst, "sum")
            # One more in the divisor, so that a single edge says less than many.
            count = sums[:, :1] + 1
            parts.setdefault(relation[2], []).extend([count.log(), sums[:, 1:] / count])
        return batch.outputs({t: torch.cat(each, 1) for t, each in parts.items()}) if parts else {}
