"""A model taken apart into its layers, so that `embed` can run one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gnn.loading.batch import Batch
from lightning_gnn.sampling.block import Block

Layer = Callable[[Block, Any], Any]


@dataclass(frozen=True)
class Layerwise:
    """How `embed` runs a model. Return one from a method `layerwise(self)` of your module.

    A module around a `GNN` can return `self.gnn.layerwise()`.

    Args:
        layers: For each layer, a function from a block and `h` to the next `h`.
        inputs: From a batch to the first `h`. Defaults to `batch.x`.
        finish: From some of the last layer's rows to the embeddings that are written.
        streaming: Whether the layers take unread `Column`s by node type, and a hub's edges in
            several pieces. This package's own layers do.

    Example:
        >>> class Net(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.conv = lg.nn.SAGEConv(8, 4)
        ...
        ...     def layer(self, block, h):
        ...         return self.conv(block.inputs(h), block.edge_index)
        ...
        ...     def layerwise(self):
        ...         return lg.nn.Layerwise([self.layer])
    """

    layers: Sequence[Layer]
    inputs: Callable[[Batch], Any] | None = None
    finish: Callable[[Tensor], Tensor] | None = None
    streaming: bool = False
