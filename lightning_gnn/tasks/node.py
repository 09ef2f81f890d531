"""Seeds that are nodes."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from lightning_gnn.containers import plain
from lightning_gnn.errors import InputError, check_choice
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import LabelSchema, Relation, Schema
from lightning_gnn.kernels.cpu.bits import BitSet, chunks
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.tasks.node_seeds import NodeSeeds
from lightning_gnn.tasks.seed_set import SeedSet
from lightning_gnn.tasks.seeds import Target
from lightning_gnn.tasks.split_task import SeedMaker, SplitTask
from lightning_gnn.tasks.splitting import (
    Splitting,
    labelled_only,
    overlap,
    split_items,
    stored_split,
)
from lightning_gnn.tasks.task import require_times


class NodeTask(SplitTask):
    """Classify or regress nodes.

    Args:
        target: The node type, or several, whose seeds are then mixed in each batch. Defaults to
            the one type that has labels.
        inductive: Train on the graph without its validation and test nodes.
        train, val, test, predict: Ids in the graph, or a boolean mask, in place of the dataset's
            split; a dict by type for several targets. `predict` defaults to every target node.
        split: `{"val": ..., "test": ..., "by": ...}` as in a spec, in place of the dataset's.
        fold: `(i, k)`: of k folds, test on fold i and validate on the next.

    Example:
        >>> data = lg.GraphDataModule(graph, lg.NodeTask(fold=(0, 5)))
        >>> data.num_seeds("test")
        20
    """

    kind = "node"
    supports_time = True
    config_keys = ("target", "inductive", *SplitTask.config_keys)
    _splits_by_default = False

    def __init__(
        self,
        target: str | Sequence[str] | None = None,
        *,
        inductive: bool = False,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        split: Mapping[str, Any] | None = None,
        fold: Sequence[int] | None = None,
    ) -> None:
        check_choice("inductive", inductive, (True, False))
        self.target = plain(target)
        self.inductive = bool(inductive)
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splitting = Splitting(given, split, fold)

    def targets(self, graph: Graph) -> list[str]:
        schema = graph.schema
        if self.target is not None:
            names: Any = self.target if isinstance(self.target, list | tuple) else [self.target]
            return sorted({schema.node_type(name) for name in names})
        if self._splitting.named:
            return sorted({schema.node_type(name) for name in self._splitting.named})
        if schema.graphs and not any(node.label or node.splits for node in schema.nodes.values()):
            raise InputError("The dataset is a collection of graphs. Use GraphTask, or task=graph.")
        labelled = [name for name, node in schema.nodes.items() if node.label]
        candidates = labelled or [name for name, node in schema.nodes.items() if node.splits]
        candidates = candidates or schema.node_types
        if len(candidates) > 1:
            raise InputError(
                f"The task could be on any of {candidates}. Choose with `NodeTask(target=...)`, "
                "or `task.target=` on the command line."
            )
        return candidates

    def label(self, schema: Schema, target: Target) -> LabelSchema | None:
        return self._table(schema, target).label

    def _seed_maker(self, graph: Graph, temporal: bool) -> SeedMaker:
        counts = {name: graph.num_nodes(name) for name in self.targets(graph)}
        if temporal:
            for name in counts:
                require_times(f"the {name!r} nodes", graph.node_stores[name].time)
        rule = self._splitting.rule or self._splitting.fold

        @cache
        def of_type(name: str, split: str) -> np.ndarray:
            store = graph.node_stores[name]
            if split == "predict":
                return np.arange(counts[name])
            if not rule:
                return stored_split(store, split)
            return split_items(repr(name), rule, graph.schema.id_maps[name].hashes, store)[split]

        def members(split: str) -> dict[str, np.ndarray]:
            given = self._splitting.ids(split, counts, graph.schema.node_type)
            return given or {name: of_type(name, split) for name in counts}

        def seeds(split: str) -> SeedSet:
            ids = {}
            for name, listed in members(split).items():
                original = partial(graph.original_ids, node_type=name)
                what = f"node(s) of type {name!r}"
                ids[name] = labelled_only(graph.node_stores[name], split, listed, what, original)
            held_out = {}
            if self.inductive and split == "train":
                later = [members("val"), members("test")]
                held_out = _edges_at(graph, later)
                for name, own in ids.items():
                    others = [group[name] for group in later]
                    ids[name] = own[~overlap(split, own, others, "node(s)", "They are left out.")]
            return NodeSeeds(graph, ids, messages=MessageGraph(graph, held_out))

        return seeds


def _edges_at(graph: Graph, groups: list[dict[str, np.ndarray]]) -> dict[Relation, BitSet]:
    """The edges that start or end at any of these nodes."""
    marked = {name: np.zeros(node.count, bool) for name, node in graph.schema.nodes.items()}
    for group in groups:
        for name, ids in group.items():
            marked[name][ids] = True
    edges = {}
    for (src, name, dst), store in graph.edge_stores.items():
        if marked[src].any() or marked[dst].any():
            size = len(store.indices)
            marks = (marked[src][a] | marked[dst][b] for a, b in map(store.ends, chunks(size)))
            edges[src, name, dst] = BitSet.of_marks(marks, size)
    return edges
