"""What a model gets at each step."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from lightning_gnn.distributed.visit import FIX, Visit, Visitor
from lightning_gnn.errors import InputError
from lightning_gnn.features.frame import Move
from lightning_gnn.graph.graph import Graph
from lightning_gnn.loading.pyg import merge_blocks
from lightning_gnn.sampling.block import Block, Nodes, like, take_rows, typed_rows
from lightning_gnn.sampling.loop import Subgraph
from lightning_gnn.tasks.task import Seeds


class Batch(Visitor):
    """One rank's seeds with their sampled neighbourhood.

    For a homogeneous graph the attributes are tensors; otherwise they are dicts by node type.
    A batch stays valid for as long as it is kept. Attributes that you add move with it.
    """

    # Not a dataclass: Lightning would rebuild it, and cast its labels along with its features.

    def __init__(
        self, graph: Graph, seeds: Seeds, subgraph: Subgraph, global_batch_size: int, ranks: int
    ) -> None:
        self.global_batch_size = global_batch_size
        self.device = torch.device("cpu")
        self.graph = graph
        self._subgraph = subgraph
        self._ranks = ranks
        self._seeds = seeds.ids
        self._labels = seeds.labels
        self._output_ids = {name: torch.from_numpy(ids) for name, ids in seeds.outputs.items()}
        self._visit = None
        if subgraph.output_route:
            rows = sum(len(nodes.ids) for nodes in subgraph.inputs.values() if nodes.features)
            routes = [block.route for block in subgraph.blocks if block.route]
            self._visit = Visit(routes, subgraph.output_route, rows)

    @property
    def blocks(self) -> list[Block]:
        """One for each layer, outermost hop first."""
        return self._neighbourhood().blocks

    @property
    def sources(self) -> dict[str, Nodes]:
        """The input nodes in typed form, whatever the graph."""
        return self._neighbourhood().inputs

    @property
    def seeds(self) -> Any:
        return self.graph.schema.unwrap(self._seeds)

    @property
    def y(self) -> Any:
        """The seeds' labels; None if the target has none."""
        return self.graph.schema.unwrap(self._labels) if self._labels else None

    @property
    def batch_size(self) -> int:
        """This rank's seeds, which may be none. `global_batch_size` counts those of all ranks."""
        return sum(len(ids) for ids in self._seeds.values())

    @property
    def output_ids(self) -> Any:
        return self.graph.schema.unwrap(self._output_ids)

    @property
    def input_ids(self) -> Any:
        """The nodes whose rows the first layer takes."""
        return self.graph.schema.unwrap({t: n.ids for t, n in self.sources.items()})

    @property
    def features(self) -> Any:
        """The input nodes' features, by name. Those that were not prefetched are read on use."""
        return self.graph.schema.unwrap({t: n.features for t, n in self.sources.items()})

    @property
    def x(self) -> Any:
        """The feature named "x". Types that lack it are left out; None if the only type does."""
        frames = {name: nodes.features for name, nodes in self.sources.items()}
        x = {name: frame["x"] for name, frame in frames.items() if "x" in frame}
        return self.graph.schema.unwrap(x) if x or not self.graph.schema.is_homogeneous else None

    @x.setter
    def x(self, value: Any) -> None:
        inputs = self.sources
        counts = {name: len(nodes.ids) for name, nodes in inputs.items()}
        for name, rows in typed_rows("batch.x", value, counts).items():
            inputs[name].features["x"] = rows

    def outputs(self, h: Any) -> Any:
        """The last layer's rows for `output_ids`: in a node task, one per seed, in order.

        In cooperative mode this is collective.
        """
        if self._visit:
            self._visit.outputs.usage.exchanged = True
            self._visit.check()
        counts, route = self._subgraph.output_counts, self._subgraph.output_route
        rows = take_rows("batch.outputs", h, counts, route)
        for name, positions in self._subgraph.output_rows.items():
            if name in rows:
                rows[name] = rows[name][positions]
        return like(h, _tie(rows))

    def mean(self, losses: Tensor | Mapping[Any, Tensor]) -> Tensor:
        """This rank's term of the mean over all ranks' seeds, from one leading row per seed.

        Its average over the ranks, which DDP takes of the gradients and `sync_dist` of a logged
        value, is that mean. With several targets, give a dict of losses.
        """
        parts = list(losses.values()) if isinstance(losses, Mapping) else [losses]
        if any(part.dim() == 0 for part in parts) or sum(map(len, parts)) != self.batch_size:
            raise InputError(
                f"batch.mean takes one row for each of the {self.batch_size} seeds, not the shape "
                f'{", ".join(str(tuple(part.shape)) for part in parts)}. Use reduction="none".'
            )
        sums = [
            part.sum(dtype=torch.promote_types(part.dtype, torch.float32))
            / math.prod(part.shape[1:])
            for part in parts
        ]
        return sum(sums[1:], sums[0]) * (self._ranks / self.global_batch_size)

    def to_pyg(self) -> Any:
        """The blocks merged into one `Data` or `HeteroData`, seeds first, as PyG's loaders give."""
        if self._visit:
            raise InputError(
                f"to_pyg() needs each seed's whole neighbourhood on one rank. {FIX}\n"
                'PyG\'s layers work there as they are. For a whole PyG model, use strategy="ddp".'
            )
        return merge_blocks(self.graph, self._subgraph, self._seeds, self.global_batch_size)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """The batch on a device. Nothing that is there already is copied."""
        device = torch.empty(0, device=device).device  # resolves "cuda" to an index
        if device == self.device:
            batch = copy.copy(self)
        else:
            batch = self.moved(Move(device, lambda t: t.to(device, non_blocking=non_blocking)))
        for name, value in vars(self).items():
            if name not in _OWN_FIELDS:
                setattr(batch, name, move_data_to_device(value, device))
        return batch

    def moved(self, move: Move) -> Batch:
        def send(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
            return {key: move.send(tensor) for key, tensor in tensors.items()}

        batch, old = copy.copy(self), self._subgraph
        inputs = {name: nodes.moved(move) for name, nodes in old.inputs.items()}
        blocks = [b.moved(move, inputs if b.sources is old.inputs else None) for b in old.blocks]
        batch._subgraph = replace(
            old,
            blocks=blocks,
            inputs=inputs,
            output_rows=send(old.output_rows),
            output_route=old.output_route and old.output_route.moved(move),
        )
        batch._seeds, batch._labels = send(self._seeds), send(self._labels)
        batch._output_ids, batch.device = send(self._output_ids), move.device
        return batch

    def _neighbourhood(self) -> Subgraph:
        if self._visit:
            self._visit.outputs.usage.needed = True  # these rows are not the seeds' rows
        return self._subgraph

    def __iter__(self) -> Iterator[Tensor]:
        # `self.log` takes the length of the first tensor that it finds as the batch size.
        yield torch.empty(self.global_batch_size, 0)

    def __repr__(self) -> str:
        return (
            f"Batch({self.batch_size} of {self.global_batch_size} seeds, {self._subgraph.blocks})"
        )


_OWN_FIELDS = frozenset(
    (
        "global_batch_size",
        "device",
        "graph",
        "_subgraph",
        "_ranks",
        "_seeds",
        "_labels",
        "_output_ids",
        "_visit",
    )
)


def _tie(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make every type's rows depend on all others', with no effect on their values.

    Weights that feed only a type without seeds then get a zero gradient and not none, which DDP
    would reject.
    """
    learned = [tensor for tensor in rows.values() if tensor.requires_grad]
    if len(learned) < 2:
        return rows
    zero = torch.stack([tensor[:0].sum().float() for tensor in learned]).sum()
    return {name: t + zero.to(t.dtype) if t.requires_grad else t for name, t in rows.items()}
