"""Learned inputs for nodes."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_gnn.errors import InputError, check_int
from lightning_gnn.graph.compatibility import SchemaBound
from lightning_gnn.graph.ids import IdMap
from lightning_gnn.graph.schema import Schema
from lightning_gnn.private_apis import AdaptsLoadedState


class NodeEmbedding(AdaptsLoadedState, SchemaBound):
    """A learned row for each node of one type. Call it on `batch.input_ids`.

    Its state holds the nodes' original ids. On another build, each row moves to its node's new
    place, and a node that is new gets the mean row, with a warning.

    Args:
        schema: The graph's schema.
        size: The width of a row.
        node_type: The type, if there are several.

    Attributes:
        weight: The parameter, [nodes, size].

    Example:
        >>> embedding = lg.nn.NodeEmbedding(graph.schema, 4)
        >>> embedding(torch.tensor([0, 5, 9])).shape
        torch.Size([3, 4])
    """

    follows_ids = True

    def __init__(self, schema: Schema, size: int, node_type: str | None = None) -> None:
        super().__init__()
        self.node_type = schema.node_type(node_type)
        # None for a schema from a checkpoint: the ids then arrive with the weights.
        self._ids = schema.id_maps.get(self.node_type)
        count = schema.nodes[self.node_type].count
        self.weight = nn.Parameter(torch.randn(count, check_int("size", size, 1)) / size**0.5)

    def forward(self, ids: Tensor) -> Tensor:
        """Look up rows.

        Args:
            ids: Node ids in the graph, of any shape.

        Returns:
            Their rows, of the shape `[*ids.shape, size]`.
        """
        return F.embedding(ids, self.weight)

    def bind(self, schema: Schema) -> None:
        ids = schema.id_maps[schema.node_type(self.node_type)]
        old = self._ids or IdMap(len(self.weight))
        if old.digest != ids.digest and (self._ids or ids.count != old.count):
            self._replace_weight(self._remap(self.weight.data, old, ids))
        self._ids = ids

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._ids.parquet if self._ids else [], dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Do nothing: `adapt_state` has used the ids already, to place the weights."""

    def adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        weight = state.get(f"{prefix}weight")
        parquet = state.get(f"{prefix}_extra_state")
        if weight is None or parquet is None:
            return
        saved = IdMap(len(weight), parquet.cpu().numpy())
        if self._ids is None:
            self._ids = saved
            self._replace_weight(self.weight.new_empty(saved.count, self.weight.shape[1]))
        elif saved.digest != self._ids.digest:
            state[f"{prefix}weight"] = self._remap(weight, saved, self._ids)

    def _replace_weight(self, rows: Tensor) -> None:
        # The same Parameter, which an optimiser may hold already, and never an inference tensor.
        with torch.inference_mode(False):
            self.weight.data = rows.clone()
            self.weight.grad = None

    def _remap(self, rows: Tensor, old: IdMap, new: IdMap) -> Tensor:
        found = find_rows(old, new, self.node_type).to(rows.device)
        moved = rows[found]
        moved[found < 0] = rows.mean(0)
        return moved


def find_rows(old: IdMap, new: IdMap, node_type: str) -> Tensor:
    """For each node of a new build, its row in the old one, or -1."""
    original = new.original(np.arange(new.count))
    found = old.internal(original)
    unknown = found < 0
    if unknown.all():
        raise InputError(
            f"None of this dataset's {new.count:,} {node_type!r} nodes has an embedding "
            "in the model. Use the dataset that it was trained on, or train anew."
        )
    if unknown.any():
        warnings.warn(
            f"{int(unknown.sum()):,} {node_type!r} node(s) have no learned embedding, for "
            f"example {str(original[unknown][0])!r}. They get the mean of all.",
            stacklevel=2,
        )
    return torch.from_numpy(found)
