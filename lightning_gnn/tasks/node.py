"""Seeds that are nodes."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_gnn.errors import InputError
from lightning_gnn.features.frame import Column
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.stores import is_labelled, split_ids
from lightning_gnn.tasks.task import Seeds, SeedSet, Task


class NodeTask(Task):
    """Classify or regress nodes.

    Args:
        target: The node type, or several, whose seeds are then mixed in each batch. Defaults to
            the one type that has labels.
        train, val, test, predict: Ids in the graph, or a boolean mask, in place of the dataset's
            split; a dict by type for several targets. `predict` defaults to every target node.
    """

    def __init__(
        self,
        target: str | Sequence[str] | None = None,
        *,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
    ) -> None:
        self.target = target
        self._given = {"train": train, "val": val, "test": test, "predict": predict}

    def targets(self, graph: Graph) -> list[str]:
        schema = graph.schema
        if self.target is not None:
            names: Any = self.target if isinstance(self.target, list | tuple) else [self.target]
            return sorted({schema.node_type(name) for name in names})
        if named := {t for ids in self._given.values() if isinstance(ids, Mapping) for t in ids}:
            return sorted(schema.node_type(name) for name in named)
        labelled = [name for name, node in schema.nodes.items() if node.label]
        candidates = labelled or [name for name, node in schema.nodes.items() if node.splits]
        candidates = candidates or schema.node_types
        if len(candidates) > 1:
            raise InputError(
                f"The task could be on any of {candidates}. Choose with `NodeTask(target=...)`, "
                "or `task.target=` on the command line."
            )
        return candidates

    def seeds(self, graph: Graph, split: str) -> SeedSet:
        targets, given = self.targets(graph), self._given[split]
        if given is not None and not isinstance(given, Mapping):
            if len(targets) > 1:
                raise InputError(f"The task has the targets {targets}, so {split} must be a dict.")
            given = {targets[0]: given}
        for name in set(given or ()) - set(targets):
            raise InputError(f"{split} has seeds of type {name!r}, but the targets are {targets}.")
        ids = {}
        for name in targets:
            count, label = graph.num_nodes(name), graph.labels(name)
            if given is not None:
                seeds = split_ids(f"The {split} seeds of type {name!r}", given.get(name, []), count)
            else:
                seeds = torch.arange(count) if split == "predict" else graph.split(split, name)
            if label is not None and split != "predict":
                seeds = _labelled_only(graph, name, split, seeds, is_labelled(label[seeds]))
            ids[name] = seeds.numpy()
        return _NodeSeeds(graph, ids)


def _labelled_only(
    graph: Graph, name: str, split: str, seeds: torch.Tensor, labelled: torch.Tensor
) -> torch.Tensor:
    if labelled.all():
        return seeds
    example = graph.original_ids(seeds[~labelled][:1], name).tolist()[0]
    warnings.warn(
        f"{int((~labelled).sum()):,} {split} node(s) of type {name!r} have no label, for example "
        f"{example!r}. They are left out of the {split} seeds; `predict` covers them.",
        stacklevel=4,
    )
    return seeds[labelled]


class _NodeSeeds(SeedSet):
    def __init__(self, graph: Graph, ids: dict[str, np.ndarray]) -> None:
        self._graph = graph
        self._ids = ids

    def __len__(self) -> int:
        return sum(len(ids) for ids in self._ids.values())

    def take(self, positions: np.ndarray) -> Seeds:
        outputs = {name: np.empty(0, np.int64) for name in self._graph.schema.nodes}
        seeds, labels, start = {}, {}, 0
        for name, ids in self._ids.items():
            mine = positions[(positions >= start) & (positions < start + len(ids))]
            outputs[name] = ids[mine - start]
            seeds[name] = torch.from_numpy(outputs[name])
            if (label := self._graph.labels(name)) is not None:
                labels[name] = Column(label, seeds[name]).read()
            start += len(ids)
        return Seeds(seeds, labels, outputs)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, ids in self._ids.items():
            digest.update(name.encode())
            digest.update(ids.data)
        return digest.hexdigest()[:16]
