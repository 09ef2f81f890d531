"""Nodes at times. A temporal batch has a row for each node and cut-off that it is reached with."""

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.kernels.interface import Ids, SampledEdges


class StaticIndex:
    """A row is a node."""

    def size(self, count: int) -> int:
        """The bound on the row numbers of a type with `count` nodes."""
        return count

    def of_outputs(self, name: str, ids: Tensor) -> np.ndarray:
        return ids.numpy()

    def of_neighbors(self, frontier: Ids, drawn: SampledEdges) -> Tensor:
        return drawn.neighbors

    def split(self, rows: Ids) -> tuple[Ids, np.ndarray | None]:
        """The rows' nodes and their cut-offs."""
        return rows, None


class TemporalIndex(StaticIndex):
    """A row is numbered node * T + t, for the t-th of the batch's T distinct cut-offs."""

    def __init__(self, times: dict[str, np.ndarray]) -> None:
        self._of_outputs = times
        self._times = np.unique(np.concatenate([[0], *times.values()]))  # never empty

    def size(self, count: int) -> int:
        return count * len(self._times)

    def of_outputs(self, name: str, ids: Tensor) -> np.ndarray:
        return ids.numpy() * len(self._times) + np.searchsorted(self._times, self._of_outputs[name])

    def of_neighbors(self, frontier: Ids, drawn: SampledEdges) -> Tensor:
        turns = np.repeat(frontier.exact.numpy() % len(self._times), np.diff(drawn.indptr.numpy()))
        return torch.from_numpy(drawn.neighbors.numpy() * np.int64(len(self._times)) + turns)

    def split(self, rows: Ids) -> tuple[Ids, np.ndarray | None]:
        nodes, turns = np.divmod(rows.exact.numpy(), len(self._times))
        return Ids.of(torch.from_numpy(nodes)), self._times[turns]
