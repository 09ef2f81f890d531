"""Counting a graph's own self-loops, for layers that give each node exactly one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.graph.stores import EdgeStore
from lightning_gnn.kernels.cpu.bits import members_among


class LoopTable:
    """Each node's self-loops among the `kept` edges of a relation. It is made at its first use,
    since most models never ask. On a spread dataset that use is collective.
    """

    def __init__(self, store: EdgeStore, kept: np.ndarray) -> None:
        self._store = store
        self._kept = kept
        self._by_device: dict[torch.device, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        # The counts and not the graph, as a copied `edge_index` takes this along.
        host = torch.device("cpu")
        return {"_by_device": {host: self.on(host)}}

    def on(self, device: torch.device) -> Tensor:
        """The counts by node id. Empty if the relation has no self-loop."""
        host = torch.device("cpu")
        if host not in self._by_device:
            self._by_device[host] = torch.from_numpy(self._count())
        if device not in self._by_device:
            self._by_device[device] = self._by_device[host].to(device)
        return self._by_device[device]

    def _count(self) -> np.ndarray:
        nodes, positions = self._store.self_loops
        nodes = nodes[members_among(self._kept, positions)]
        if not len(nodes):
            return np.empty(0, np.int32)
        return np.bincount(nodes, minlength=len(self._store.indptr) - 1).astype(np.int32)


class BlockLoops(NamedTuple):
    """The self-loops of one block's sources."""

    table: LoopTable
    ids: Tensor  # of the sources
    hidden: np.ndarray  # the node of each self-loop that this step hides

    def counts(self) -> Tensor | None:
        """For each source, on the device of `ids`. None if the relation has no self-loop."""
        table = self.table.on(self.ids.device)
        if not len(table):
            return None
        counts = table[self.ids]
        if len(self.hidden):
            counts = counts - occurrences(self.ids, torch.from_numpy(self.hidden).to(table.device))
        return counts


def occurrences(ids: Tensor, among: Tensor) -> Tensor:
    """How often each id is in `among`, which is sorted."""
    return torch.searchsorted(among, ids, right=True) - torch.searchsorted(among, ids)
