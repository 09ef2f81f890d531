"""Seeds that are whole small graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.splits import SplitRule
from lightning_gnn.graph.stores import GraphStore
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.tasks.seeds import GRAPHS, Seeds, features_of, labels_of
from lightning_gnn.tasks.splitting import (
    Splitting,
    labelled_only,
    overlap,
    rest_of,
    split_items,
    stored_split,
)
from lightning_gnn.tasks.task import SeedSet, Step, Task, digest_of, refuse_times

DEFAULT_SPLIT = SplitRule(val=0.1, test=0.1)


class GraphTask(Task):
    """Classify or regress the small graphs of a collection.

    All nodes of a batch's graphs are outputs, so fan-outs of -1 give their disjoint union.

    Args:
        train, val, test, predict, split, fold: As for `NodeTask`, of graphs. A dataset without
            a split holds out 10% and 10% by hash.
    """

    def __init__(
        self,
        *,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        split: Mapping[str, Any] | None = None,
        fold: Sequence[int] | None = None,
    ) -> None:
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splitting = Splitting(given, split, fold)

    def targets(self, graph: Graph) -> list[str]:
        return list(GRAPHS)

    def bind(self, graph: Graph, temporal: bool = False) -> Callable[[str], SeedSet]:
        refuse_times(self, temporal)
        if not (store := graph.graph_store):
            raise InputError(
                "GraphTask needs a collection of small graphs, and this dataset is one graph. "
                "Set `graph` on the spec's node tables, or give a sequence of PyG graphs."
            )
        rule = self._splitting.rule_for(store, DEFAULT_SPLIT)

        def members(split: str) -> np.ndarray:
            if given := self._splitting.ids(split, {"graphs": store.ids.count}, str):
                return given["graphs"]
            if split == "predict":
                return np.arange(store.ids.count)
            if rule:
                return split_items("graphs", rule, store.ids.hashes, store)[split]
            if split == "train" and not store.splits:
                return rest_of(store.ids.count, [members("val"), members("test")])
            return stored_split(store, split)

        def seeds(split: str) -> SeedSet:
            ids = members(split)
            if split == "train":
                later = [members("val"), members("test")]
                ids = ids[~overlap(split, ids, later, "graph(s)", "They are left out.")]
            ids = labelled_only(store, split, ids, "graph(s)", graph.original_graph_ids)
            return _GraphSeeds(graph, store, ids)

        return seeds


class _GraphSeeds(SeedSet):
    def __init__(self, graph: Graph, store: GraphStore, ids: np.ndarray) -> None:
        self._members = {t: n.members for t, n in graph.node_stores.items() if n.members}
        self._stores = {GRAPHS: store}
        self._ids = ids
        self.messages = MessageGraph(graph)

    def __len__(self) -> int:
        return len(self._ids)

    def take(self, step: Step) -> Seeds:
        chosen = self._ids[step.positions[step.mine]]
        ids, index, outputs = {GRAPHS: torch.from_numpy(chosen)}, {}, {}
        for name, members in self._members.items():
            index[name], outputs[name] = map(torch.from_numpy, members.take(chosen))
        features = features_of(self._stores, ids, step.float_dtype)
        return Seeds(ids, labels_of(self._stores, ids), outputs, features, graph_index=index)

    def digest(self) -> str:
        return digest_of({"graphs": self._ids})
