"""Nodes at times. A temporal batch has a row for each node and cut-off that it is reached with."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


class TemporalIndex:
    """Numbers a (node, cut-off) pair as node * T + t, for the t-th of the batch's T cut-offs.

    One integer for each pair lets the ordinary kernel deduplicate them.
    """

    def __init__(self, cutoffs: Iterable[np.ndarray]) -> None:
        self._cutoffs = np.unique(np.concatenate([[0], *cutoffs]))  # never empty

    def __len__(self) -> int:
        return len(self._cutoffs)

    def ranks(self, times: Tensor) -> np.ndarray:
        """Each time's place among the batch's cut-offs."""
        return np.searchsorted(self._cutoffs, times.numpy())

    def cutoffs(self, ranks: np.ndarray) -> Tensor:
        return torch.from_numpy(self._cutoffs[ranks])

    def join(self, ids: Tensor, ranks: np.ndarray) -> Tensor:
        return torch.from_numpy(ids.numpy() * np.int64(len(self)) + ranks)

    def split(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes and their cut-offs."""
        ids, ranks = np.divmod(pairs.numpy(), len(self))
        return torch.from_numpy(ids), self.cutoffs(ranks)
