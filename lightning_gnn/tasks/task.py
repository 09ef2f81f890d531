"""What the loader asks of a task."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.sampling.request import Position
from lightning_gnn.tasks.seeds import Seeds

K = TypeVar("K")


@dataclass(frozen=True)
class Step:
    """One step, as a rank sees it. Every rank can work out the whole global batch by itself."""

    positions: np.ndarray  # of the global batch's seeds, in their SeedSet
    mine: slice  # this rank's part of those
    position: Position  # in the run
    cooperative: bool
    float_dtype: torch.dtype | None  # that floating features are cast to

    def key(self, *purpose: int | str) -> np.uint64:
        return self.position.key(*purpose)


class SeedSet(ABC):
    """The seeds of one split, in a fixed order, and the edges that carry messages to them."""

    messages: MessageGraph

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, step: Step) -> Seeds:
        """Called from several threads."""

    @abstractmethod
    def digest(self) -> str:
        """Equal for the same seeds in the same order."""


class Task(ABC):
    """Settings only, so that one task can serve any graph."""

    _splits_by_default = True

    @abstractmethod
    def targets(self, graph: Graph) -> list[Any]:
        """The types that seeds are drawn from."""

    @abstractmethod
    def bind(self, graph: Graph, temporal: bool = False) -> Callable[[str], SeedSet]:
        """Check the settings. The result gives the seeds of "train", "val", "test" or "predict".

        For a `temporal` sampler, they come with times.
        """

    def seeds(self, graph: Graph, split: str) -> SeedSet:
        return self.bind(graph)(split)

    def may_validate(self, graph: Graph) -> bool:
        """Whether its settings and the dataset hold out seeds for validation, reading none."""
        if not (splitting := getattr(self, "_splitting", None)) or splitting.fold:
            return True
        if splitting.rule or "val" in splitting.given:
            return bool(splitting.rule.val if splitting.rule else len(splitting.given["val"]))
        tables: Any = dict([*graph.schema.nodes.items(), *graph.schema.edges.items()])
        stored = [tables[target].splits for target in self.targets(graph)]
        return any(each.get("val", self._splits_by_default) for each in stored)

    def settings(self) -> str:
        """What ranks must agree on, beyond the seeds."""
        plain = (bool, int, float, str)
        return str({k: v for k, v in vars(self).items() if isinstance(v, plain)})


def by_target(
    groups: Mapping[K, Sized], positions: np.ndarray
) -> Iterator[tuple[K, np.ndarray, np.ndarray]]:
    """For groups laid end to end: which of `positions` fall into each, and where in it."""
    start = 0
    for key, group in groups.items():
        places = np.flatnonzero((positions >= start) & (positions < start + len(group)))
        yield key, places, positions[places] - start
        start += len(group)


def require_times(what: str, times: object) -> None:
    if times is None:
        raise InputError(
            f"Temporal sampling needs the time of each seed, and {what} have none. Set `time` in "
            "the spec, or give `node_time=` or `edge_time=` to `from_tensors`."
        )


def refuse_times(task: Task, temporal: bool) -> None:
    if temporal:
        raise InputError(
            f"{type(task).__name__} has no time for each of its outputs, so it cannot be sampled "
            "by time. Leave out `temporal`, or use a node, edge or link task."
        )


def digest_of(arrays: Mapping[Any, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(str(name).encode())
        digest.update(array.data)
    return digest.hexdigest()[:16]
