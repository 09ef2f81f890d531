"""Seeds that are nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from lightning_gnn.errors import InputError, check_choice
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.bits import BitSet, chunks
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.tasks.seeds import Seeds, labels_of
from lightning_gnn.tasks.splitting import (
    Splitting,
    labelled_only,
    overlap,
    split_items,
    stored_split,
)
from lightning_gnn.tasks.task import SeedSet, Step, Task, by_target, digest_of, require_times


class NodeTask(Task):
    """Classify or regress nodes.

    Args:
        target: The node type, or several, whose seeds are then mixed in each batch. Defaults to
            the one type that has labels.
        inductive: Train on the graph without its validation and test nodes.
        train, val, test, predict: Ids in the graph, or a boolean mask, in place of the dataset's
            split; a dict by type for several targets. `predict` defaults to every target node.
        split: `{"val": ..., "test": ..., "by": ...}` as in a spec, in place of the dataset's.
        fold: `(i, k)`: of k folds, test on fold i and validate on the next.
    """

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
        self.target, self.inductive = target, bool(inductive)
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splitting = Splitting(given, split, fold)

    def targets(self, graph: Graph) -> list[str]:
        schema = graph.schema
        if self.target is not None:
            names: Any = self.target if isinstance(self.target, list | tuple) else [self.target]
            return sorted({schema.node_type(name) for name in names})
        if named := self._splitting.named:
            return sorted({schema.node_type(name) for name in named})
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

    def bind(self, graph: Graph, temporal: bool = False) -> Callable[[str], SeedSet]:
        counts = {name: graph.num_nodes(name) for name in self.targets(graph)}
        for name in counts if temporal else ():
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
            ids, held_out = members(split), {}
            for name, store in ((name, graph.node_stores[name]) for name in ids):
                original = partial(graph.original_ids, node_type=name)
                what = f"node(s) of type {name!r}"
                ids[name] = labelled_only(store, split, ids[name], what, original)
            if self.inductive and split == "train":
                held_out = _edges_at(graph, later := [members("val"), members("test")])
                for name, mine in ids.items():
                    theirs = [group[name] for group in later]
                    ids[name] = mine[~overlap(split, mine, theirs, "node(s)", "They are left out.")]
            return NodeSeeds(graph, ids, MessageGraph(graph, held_out), temporal)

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


class NodeSeeds(SeedSet):
    def __init__(
        self,
        graph: Graph,
        ids: dict[str, np.ndarray],
        messages: MessageGraph,
        temporal: bool = False,
    ) -> None:
        self._temporal = temporal
        self._graph = graph
        self._ids = ids
        self.messages = messages

    def __len__(self) -> int:
        return sum(len(ids) for ids in self._ids.values())

    def take(self, step: Step) -> Seeds:
        chosen = by_target(self._ids, step.positions[step.mine])
        ids = {name: torch.from_numpy(self._ids[name][places]) for name, _, places in chosen}
        none = torch.from_numpy(np.empty(0, np.int64))
        outputs = {name: ids.get(name, none) for name in self._graph.schema.nodes}
        stores, times = self._graph.node_stores, {}
        for name, rows in outputs.items() if self._temporal else ():
            time = stores[name].time
            times[name] = (rows if time is None else time[rows]).numpy()  # only targets have rows
        return Seeds(ids, labels_of(stores, ids), outputs, times=times)

    def digest(self) -> str:
        return digest_of(self._ids)
