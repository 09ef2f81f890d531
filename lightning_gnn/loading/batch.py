"""What a model gets at each step."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_gnn.distributed.tracker import FIX, ExchangeTracker, TrackedBatch
from lightning_gnn.errors import InputError
from lightning_gnn.features.column import Move
from lightning_gnn.graph.graph import Graph
from lightning_gnn.kernels.cpu.rng import derive_key
from lightning_gnn.kernels.eager import eager_members
from lightning_gnn.loading.pyg import merge_blocks
from lightning_gnn.loading.segments import reduce_rows
from lightning_gnn.sampling.block import Block, Nodes, like, take_rows, typed_rows
from lightning_gnn.sampling.loop import Subgraph
from lightning_gnn.tasks.seeds import GRAPHS, Candidates, Seeds


@eager_members
class Batch(TrackedBatch):
    """One rank's seeds with their sampled neighbourhood.

    For a homogeneous graph the attributes are tensors; otherwise they are dicts by node type.
    A batch stays valid for as long as it is kept. Attributes that you add move with it.
    """

    # Not a dataclass: Lightning would rebuild it, and cast its labels along with its features.

    def __init__(
        self,
        graph: Graph,
        seeds: Seeds,
        subgraph: Subgraph,
        global_batch_size: int,
        ranks: int,
        key: int,
    ) -> None:
        self.global_batch_size = global_batch_size
        self.device = torch.device("cpu")
        self.graph = graph
        self._subgraph = subgraph
        self._ranks = ranks
        self._key = key
        self._seeds = seeds
        self._tracker = None
        self._waited = 0.0  # seconds, in which its consumer had nothing to do
        if subgraph.output_route:
            rows = sum(len(nodes.ids) for nodes in subgraph.inputs.values() if nodes.features)
            routes = [block.route for block in subgraph.blocks if block.route]
            self._tracker = ExchangeTracker(routes, subgraph.output_route, rows)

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
        return self._by_target(self._seeds.ids)

    @property
    def y(self) -> Any:
        """The seeds' labels; None if the target has none."""
        return self._by_target(self._seeds.labels) if self._seeds.labels else None

    @y.setter
    def y(self, value: Any) -> None:
        labels = (
            dict(value) if isinstance(value, Mapping) else dict.fromkeys(self._seeds.ids, value)
        )
        self._seeds = replace(self._seeds, labels=labels)

    @property
    def seed_features(self) -> Any:
        """In an edge, link or graph task: the seeds' own features, by name."""
        return self._by_target(self._part("features", "an edge, link or graph task"))

    @property
    def pairs(self) -> Any:
        """Rows of `outputs`, sources over destinations: int64 [2, pairs], by target relation."""
        return self._of_pairs("rows")

    @property
    def pair_labels(self) -> Any:
        """An edge task's labels. Otherwise 1.0 for the positives, which lead, and then 0.0."""
        return self._of_pairs("labels")

    @property
    def pair_seed(self) -> Any:
        """For each pair, the position of its seed in `seeds`."""
        return self._of_pairs("seed")

    @property
    def pooled(self) -> Any:
        """In a link task: whether each positive is to be ranked against all of the split's
        negatives, and not only its own. By target relation.
        """
        pairs = self._part("pairs", "an edge, link or anchor task")
        return self.graph.schema.unwrap({r: r in self._seeds.pooled for r in pairs})

    @property
    def candidates(self) -> Candidates:
        """In an anchor task: the `anchors`' rows of `outputs`, the candidates' `rows`, and which
        of those are `negative` for each anchor.
        """
        return self._part("candidates", "an anchor task")

    @property
    def graph_index(self) -> Any:
        """In a graph task: for each row of `outputs`, the position of its graph in `seeds`."""
        return self.graph.schema.unwrap(self._part("graph_index", "a graph task"))

    @property
    def batch_size(self) -> int:
        """This rank's seeds, which may be none. `global_batch_size` counts those of all ranks."""
        return sum(len(ids) for ids in self._seeds.ids.values())

    @property
    def output_ids(self) -> Any:
        return self.graph.schema.unwrap(self._seeds.outputs)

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
        if self._tracker:
            self._tracker.outputs.usage.exchanged = True
            self._tracker.check()
        counts, route = self._subgraph.output_counts, self._subgraph.output_route
        rows = take_rows("batch.outputs", h, counts, route)
        for name, positions in self._subgraph.output_rows.items():
            if name in rows:
                rows[name] = rows[name][positions]
        return like(h, _tie(rows))

    def pool(self, rows: Any, reduce: str = "mean") -> Any:
        """In a graph task: from the rows of `outputs`, their "mean", "sum" or "max" by graph."""
        index = self._part("graph_index", "a graph task")
        typed = typed_rows("batch.pool", rows, {name: len(each) for name, each in index.items()})
        size = self.batch_size
        return like(rows, {t: reduce_rows(v, index[t], size, reduce) for t, v in typed.items()})

    def by_seed(self, values: Any, reduce: str = "mean") -> Any:
        """From a leading row per pair, one per seed, as `mean` takes. By relation, like `pairs`."""
        pairs = self._part("pairs", "an edge, link or anchor task")
        typed = values if isinstance(values, Mapping) else dict.fromkeys(pairs, values)
        reduced = {}
        for relation, rows in typed.items():
            if relation not in pairs or rows.shape[:1] != pairs[relation].seed.shape:
                due = {r: len(each.seed) for r, each in pairs.items()}
                raise InputError(
                    f"batch.by_seed takes a row for each pair, {due}, not the shape "
                    f"{tuple(rows.shape)} for {relation}."
                )
            size = len(self._seeds.ids[relation if relation in self._seeds.ids else relation[0]])
            reduced[relation] = reduce_rows(rows, pairs[relation].seed, size, reduce)
        return like(values, reduced)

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

    def generator(self, purpose: str = "") -> torch.Generator:
        """A new CPU generator for a transform, whose seed depends on no thread or worker."""
        return torch.Generator().manual_seed(int(derive_key(self._key, purpose)))

    def to_pyg(self) -> Any:
        """The blocks merged into one `Data` or `HeteroData`, seeds first, as PyG's loaders give."""
        if self._tracker:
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
        for name, value in self.added().items():
            setattr(batch, name, move_data_to_device(value, device))
        return batch

    def added(self) -> dict[str, Any]:
        """The attributes that the user has set."""
        return {name: value for name, value in vars(self).items() if name not in _OWN_FIELDS}

    def moved(self, move: Move) -> Batch:
        batch, old = copy.copy(self), self._subgraph
        inputs = {name: nodes.moved(move) for name, nodes in old.inputs.items()}
        blocks = [b.moved(move, inputs if b.sources is old.inputs else None) for b in old.blocks]
        batch._subgraph = replace(
            old,
            blocks=blocks,
            inputs=inputs,
            output_rows={name: move.send(rows) for name, rows in old.output_rows.items()},
            output_route=old.output_route and old.output_route.moved(move),
        )
        if added := self.added():  # fetched rows among them may belong to a side stream
            apply_to_collection(added, Tensor, move.keep, allow_frozen=True)
        batch._seeds, batch.device = self._seeds.moved(move), move.device
        return batch

    def _by_target(self, values: Mapping[Any, Any]) -> Any:
        return values[GRAPHS] if GRAPHS in values else self.graph.schema.unwrap(values)

    def _part(self, name: str, task: str) -> Any:
        if not (part := getattr(self._seeds, name)):
            raise InputError(f"This batch has no {name}: those come with {task}. Set `task`.")
        return part

    def _of_pairs(self, field: str) -> Any:
        pairs = self._part("pairs", "an edge, link or anchor task")
        return self.graph.schema.unwrap({r: getattr(each, field) for r, each in pairs.items()})

    def _neighbourhood(self) -> Subgraph:
        if self._tracker:
            self._tracker.outputs.usage.needed = True  # these rows are not the seeds' rows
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
        "_key",
        "_seeds",
        "_tracker",
        "_waited",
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
