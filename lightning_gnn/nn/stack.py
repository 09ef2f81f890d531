"""A whole model, for any schema."""

import json
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.compatibility import SchemaBound, check_compatible
from lightning_gnn.graph.schema import Schema
from lightning_gnn.kernels.eager import eager
from lightning_gnn.loading.batch import Batch
from lightning_gnn.nn.aggregation import Rows, dense
from lightning_gnn.nn.dense import Linear, relu_
from lightning_gnn.nn.embedding import NodeEmbedding
from lightning_gnn.nn.hetero import HeteroConv
from lightning_gnn.nn.layers import GATConv, GCNConv, GINConv, SAGEConv, Size
from lightning_gnn.nn.sparse import SparseEmbedding
from lightning_gnn.sampling.block import Block, Nodes

LAYERS: dict[str, Any] = {"sage": SAGEConv, "gcn": GCNConv, "gat": GATConv, "gin": GINConv}
EMBEDDINGS: dict[str, Any] = {"embedding": NodeEmbedding, "sparse": SparseEmbedding}


class GNN(SchemaBound):
    """Layers over a batch's blocks. `gnn(batch)` gives the rows of `batch.outputs`.

    Args:
        schema: `dm.schema`.
        layer: "sage", "gcn", "gat" or "gin".
        hidden_size: The width of each layer.
        num_layers: One for each fan-out. With 0, a linear map of each seed's own features.
        out_size: The width of the last layer, which has no activation. Defaults to `hidden_size`.
        dropout: Between layers.
        input_dropout: On the input rows.
        heads: Of "gat". A last layer whose width they do not divide has one.
        layer_norm: Normalise each row between layers.
        featureless: The input of a type with no "x": a learned "embedding", a "sparse" one
            (see `SparseEmbedding`), or "constant".
    """

    def __init__(
        self,
        schema: Schema,
        layer: str = "sage",
        *,
        hidden_size: int = 256,
        num_layers: int = 2,
        out_size: int | None = None,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        heads: int = 4,
        layer_norm: bool = False,
        featureless: str = "embedding",
    ) -> None:
        super().__init__()
        check_choice("layer", layer, LAYERS)
        check_choice("featureless", featureless, (*EMBEDDINGS, "constant"))
        check_choice("layer_norm", layer_norm, (True, False))
        for option, rate in (("dropout", dropout), ("input_dropout", input_dropout)):
            if not isinstance(rate, int | float) or not 0 <= rate < 1:
                raise InputError(f"{option} must be at least 0 and below 1, not {rate!r}.")
        self.schema = schema.with_ids(None)
        self._bound: Schema | None = None
        self.num_layers = check_int("num_layers", num_layers, 0)
        check_int("hidden_size", hidden_size, 1)
        self.out_size = hidden_size if out_size is None else check_int("out_size", out_size, 1)
        self.dropout, self.input_dropout = dropout, input_dropout
        # Tells the DataModule not to prefetch what the first layer sums straight from the store.
        fused = layer != "gat" and num_layers and not input_dropout
        self.lazy_features = ("x",) if fused else ()

        self.inputs = nn.ModuleList()
        sizes = {}
        for name, node in schema.nodes.items():
            if node.features and "x" not in node.features:
                warnings.warn(
                    f"The model reads only the feature named 'x', so it ignores those of {name!r}: "
                    f"{list(node.features)}. Name its input 'x', as `features: [COLUMNS]` does.",
                    stacklevel=2,
                )
            learned = not schema.feature_size(name) and featureless in EMBEDDINGS
            self.inputs.append(
                EMBEDDINGS[featureless](schema, hidden_size, name) if learned else nn.Identity()
            )
            sizes[name] = hidden_size if learned else schema.feature_size(name) or 1
        self.layers = nn.ModuleList()
        self.norms = nn.ModuleList()
        for i in range(num_layers):
            last = i == num_layers - 1
            size, make = self.out_size if last else hidden_size, LAYERS[layer]
            if layer == "gat":
                odd = size != hidden_size and size % check_int("heads", heads, 1)
                make = partial(make, heads=1 if odd else heads)
            self.layers.append(_Layer(schema, make, sizes, size))
            sizes = dict.fromkeys(sizes, size)
            if not layer_norm and not last:
                self.layers[i].take_over_relu()  # type: ignore[operator]
            if layer_norm and not last:
                self.norms.append(nn.ModuleList(nn.LayerNorm(size) for _ in sizes))
        self.direct = nn.ModuleList(
            Linear(n, self.out_size) for n in sizes.values() if not num_layers
        )

    @eager
    def forward(self, batch: Batch) -> Any:
        if len(batch.blocks) != self.num_layers:
            raise InputError(
                f"The sampler has {len(batch.blocks)} fan-out(s), but the model has "
                f"{self.num_layers} layer(s). Give one fan-out for each layer."
            )
        h = self._input_rows(batch)
        for number, block in enumerate(batch.blocks):
            h = self._layer(number, block, h)
        return self.schema.unwrap(batch.outputs(h if self.num_layers else self._direct(h)))

    def _input_rows(self, batch: Batch) -> dict[str, Any]:
        """The first layer's `h`, by node type."""
        if batch.graph.schema is not self._bound:  # a batch that came without its DataModule
            self.bind(batch.graph.schema)
        modules = zip(self.schema.nodes, self.inputs)
        return {name: self._input(name, batch.sources[name], module) for name, module in modules}

    def _layer(self, number: int, block: Block, h: dict[str, Any]) -> dict[str, Tensor]:
        """The next `h`, with the activation and dropout that follow every layer but the last."""
        if not self.num_layers:
            return self._direct(block.inputs(h)[1])
        h = self.layers[number](block, h)
        if number == self.num_layers - 1:
            return h
        norms = self.norms[number].children() if self.norms else ()
        h |= {name: norm(h[name]) for name, norm in zip(self.schema.nodes, norms)}
        done: Any = self.layers[number].activated
        h |= {name: relu_(rows) for name, rows in h.items() if name not in done}
        return {name: F.dropout(rows, self.dropout, self.training) for name, rows in h.items()}

    def bind(self, schema: Schema) -> None:
        check_compatible(self.schema, schema)
        for module in self.inputs:
            if isinstance(module, NodeEmbedding | SparseEmbedding):
                module.bind(schema)
        self._bound = schema

    def requires_grad_(self, requires_grad: bool = True) -> "GNN":
        for module in self.inputs:  # a sparse table has no Parameter to find
            module.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    def get_extra_state(self) -> Tensor:
        """What the weights mean, so that loading them for other features or classes is refused."""
        text = bytearray(json.dumps(self.schema.to_dict()).encode())
        return torch.frombuffer(text, dtype=torch.uint8).clone()

    def set_extra_state(self, state: Tensor) -> None:
        check_compatible(Schema.from_dict(json.loads(state.cpu().numpy().tobytes())), self.schema)

    def _direct(self, h: dict[str, Any]) -> dict[str, Tensor]:
        return {
            name: linear(dense(h[name])) for name, linear in zip(self.schema.nodes, self.direct)
        }

    def _input(self, name: str, nodes: Nodes, module: nn.Module) -> Rows:
        dtype = next(self.parameters()).dtype
        rows: Rows
        if isinstance(module, NodeEmbedding | SparseEmbedding):
            rows = module(nodes.ids)
        elif not self.schema.feature_size(name):
            return torch.ones(len(nodes.ids), 1, dtype=dtype, device=nodes.ids.device)
        else:
            rows = nodes.features.column("x")
            if rows.dtype != dtype or len(rows.scheme.shape) != 1:
                rows = dense(rows).reshape(len(rows), self.schema.feature_size(name)).to(dtype)
        if self.input_dropout and self.training:
            return F.dropout(dense(rows), self.input_dropout)
        return rows


class _Layer(nn.Module):
    """A convolution for each relation, and a linear map for each type that none leads to."""

    def __init__(
        self,
        schema: Schema,
        make: Callable[[Size, int], nn.Module],
        in_sizes: dict[str, int],
        out_size: int,
    ) -> None:
        super().__init__()
        convs = {}
        for src, name, dst in schema.relations:
            in_size = in_sizes[src] if src == dst else (in_sizes[src], in_sizes[dst])
            convs[src, name, dst] = make(in_size, out_size)
        self.conv = HeteroConv(convs)
        self.unreached = [
            name for name in schema.nodes if all(r[2] != name for r in schema.relations)
        ]
        self.carry = nn.ModuleList(Linear(in_sizes[name], out_size) for name in self.unreached)
        self.activated: set[str] = set()

    def take_over_relu(self) -> None:
        """For each type whose rows come straight out of one linear map."""
        targets = [relation[2] for relation in self.conv.relations]
        for name, conv in zip(targets, self.conv.layers):
            if targets.count(name) == 1 and isinstance(conv, SAGEConv | GCNConv):
                conv.linear.relu = True
                self.activated.add(name)

    def forward(self, block: Block, h: dict[str, Any]) -> dict[str, Tensor]:
        src, dst = block.inputs(h)
        out = self.conv((src, dst), {r: edges.adjacency for r, edges in block.edges.items()})
        return out | {
            name: linear(dense(dst[name])) for name, linear in zip(self.unreached, self.carry)
        }
