"""One layer of a heterogeneous model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_gnn.errors import InputError, check_choice
from lightning_gnn.graph.schema import Relation


class HeteroConv(nn.Module):
    """Runs a layer (ours or PyG's) on each relation, and sums or averages them by destination type.

    A relation with no edges still runs, so that under DDP every rank uses every weight.

    Args:
        layers: By relation, as in `schema.relations`.
        aggregation: "sum" or "mean".

    Example:
        >>> buys = ("user", "buys", "item")
        >>> x = {"user": torch.ones(2, 3), "item": torch.ones(2, 5)}
        >>> shop = lg.Graph.from_tensors({buys: [[0, 1], [1, 0]]}, x=x, train={"item": [0, 1]})
        >>> data = lg.GraphDataModule(shop, sampler=lg.NeighborSampler([-1]))
        >>> batch = next(iter(data.train_dataloader()))
        >>> conv = lg.nn.HeteroConv({buys: lg.nn.SAGEConv((3, 5), 16)})
        >>> conv(batch.blocks[0].inputs(batch.x), batch.blocks[0].edge_index)["item"].shape
        torch.Size([2, 16])
    """

    def __init__(self, layers: Mapping[Relation, nn.Module], aggregation: str = "sum") -> None:
        super().__init__()
        check_choice("aggregation", aggregation, ("sum", "mean"))
        for relation, layer in layers.items():
            if relation[0] != relation[2] and getattr(layer, "add_self_loops", False):
                raise InputError(
                    f"The layer for {relation} would add self-loops between two node types, which "
                    "joins unrelated nodes. Make it with add_self_loops=False."
                )
        self.aggregation = aggregation
        self.relations = sorted(layers)
        self.layers = nn.ModuleList(layers[relation] for relation in self.relations)

    def forward(
        self,
        h: tuple[Mapping[str, Any], Mapping[str, Any]],
        edges: Mapping[Relation, Any],
        **by_relation: Mapping[Relation, Any],
    ) -> dict[str, Tensor]:
        """Compute the destinations' rows.

        Args:
            h: `block.inputs(h)`.
            edges: `block.edge_index`.
            **by_relation: Further arguments for the layers, each as a dict by relation.

        Returns:
            The rows of each type that a relation leads to.
        """
        if not isinstance(h, tuple):
            raise InputError("Call HeteroConv as `conv(block.inputs(h), block.edge_index)`.")
        src, dst = h
        parts: dict[str, list[Tensor]] = {}
        for relation, layer in zip(self.relations, self.layers):
            missing = [name for name in (relation[0], relation[2]) if name not in src]
            if missing:
                raise InputError(
                    f"The relation {relation} needs rows of type {missing[0]!r}, but got "
                    f"{list(src)}. Give a featureless type a `NodeEmbedding`, and carry a type "
                    "that no relation leads to from layer to layer."
                )
            extra = {k: values[relation] for k, values in by_relation.items() if relation in values}
            out = layer((src[relation[0]], dst[relation[2]]), edges[relation], **extra)
            if isinstance(edges[relation], Tensor) and not edges[relation].numel():
                # Some of PyG's layers return early, and leave out the weights for edge features.
                out = out + sum(w.flatten()[:0].sum().to(out.dtype) for w in layer.parameters())
            parts.setdefault(relation[2], []).append(out)
        totals = {name: sum(outs[1:], outs[0]) for name, outs in parts.items()}
        if self.aggregation == "mean":
            return {name: total / len(parts[name]) for name, total in totals.items()}
        return totals
