"""Nodes at times. A temporal batch has a row for each node and cut-off that it is reached with."""

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.kernels.interface import Ids, Kernels
from lightning_gnn.sampling.node_set import NodeSet


class TemporalIndex:
    """Numbers a (node, cut-off) pair: its `shift` lowest bits are the cut-off's rank in the batch.

    One integer for each pair lets the ordinary kernels deduplicate and route them. In cooperative
    mode, `cutoffs` has those of all ranks.
    """

    def __init__(self, cutoffs: np.ndarray, kernels: Kernels) -> None:
        self._cutoffs = np.unique(cutoffs) if len(cutoffs) else np.zeros(1, np.int64)
        self._kernels = kernels
        self._on_device = kernels.from_host(self._cutoffs)
        self.shift = (len(self._cutoffs) - 1).bit_length()

    def __len__(self) -> int:
        return len(self._cutoffs)

    def ranks(self, times: np.ndarray) -> np.ndarray:
        """Each time's place among the batch's cut-offs."""
        return np.searchsorted(self._cutoffs, times)

    def cutoffs(self, ranks: np.ndarray) -> Tensor:
        return torch.from_numpy(self._cutoffs[ranks])

    def pairs(self, ids: np.ndarray, times: np.ndarray) -> np.ndarray:
        return ids << self.shift | self.ranks(times)

    def nodes(self, node_type: str, pairs: Ids) -> NodeSet:
        """On a GPU, this waits for the number of pairs."""
        self._kernels.resolve([pairs])
        ids, times = self._kernels.split_pairs(pairs.exact, self.shift, self._on_device)
        return NodeSet(node_type, self._kernels, Ids.of(ids), times=times, pairs=pairs.exact)
