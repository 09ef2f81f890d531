"""What the loader asks of a task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_gnn.graph.graph import Graph


@dataclass(frozen=True)
class Seeds:
    """One rank's seeds for one step, by target."""

    ids: dict[Any, Tensor]
    labels: dict[Any, Tensor]
    outputs: dict[str, np.ndarray]  # by node type, all present: the nodes that need a row


class SeedSet(ABC):
    """The seeds of one split, in a fixed order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, positions: np.ndarray) -> Seeds:
        """Called from several threads."""

    @abstractmethod
    def digest(self) -> str:
        """Equal for the same seeds in the same order."""


class Task(ABC):
    """Settings only, so that one task can serve any graph."""

    @abstractmethod
    def seeds(self, graph: Graph, split: str) -> SeedSet:
        """The seeds of "train", "val", "test" or "predict"."""

    @abstractmethod
    def targets(self, graph: Graph) -> list[Any]:
        """The types that seeds are drawn from."""
