"""The nodes that a sampler works on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError, check_int
from lightning_gnn.features.column import row_ids
from lightning_gnn.kernels.cpu.backend import CpuKernels
from lightning_gnn.kernels.cpu.rng import GOLDEN, derive_key, mix_all
from lightning_gnn.kernels.interface import Ids, Kernels


@dataclass(frozen=True, eq=False, repr=False)
class NodeSet:
    """Nodes of one type, which may repeat. A sampler gets its seeds and their neighbours as these.

    `len(nodes)` counts the rows, and `nodes[rows]` picks some by a mask, positions or a slice.
    To make one from ids of your own, call `SamplingContext.nodes`.

    Attributes:
        node_type: The type of every row.
        seed: For each row, the number of the seed that it was reached from. The batch's seeds are
            numbered through all types, so do not draw by these numbers: they depend on the batch.
            None where rows are shared by several seeds, as in `Subgraph.frontier`.
        times: In a temporal batch, each row's cut-off. Otherwise None.

    Example:
        >>> class Walk(lg.Sampler):
        ...     def sample(self, seeds, context):
        ...         walkers = seeds["node"].repeat(4)
        ...         step = context.neighbors(walkers, context.relations[0], fanout=1)
        ...         return context.induced_subgraph([step.sources])
    """

    node_type: str
    kernels: Kernels
    rows: Ids  # on a GPU, their count may not have reached the host yet
    seed: Tensor | None = None
    times: Tensor | None = None
    streams: np.ndarray | None = None  # uint64. A row draws by its stream, or else by its id.
    pairs: Tensor | None = None  # of a temporal frontier, as its `TemporalIndex` numbers the rows

    @property
    def ids(self) -> Tensor:
        """Each row's id in the graph, int64. It is a copy, which you may edit."""
        self.kernels.resolve([self.rows])
        ids = self.rows.exact
        return torch.from_numpy(ids.numpy().copy()) if ids.is_cpu else ids.clone()

    def repeat(self, count: int) -> NodeSet:
        """Copy each row, for instance to start several walks from it.

        Each copy, and every node that is reached from it, draws independently of all others.

        Args:
            count: The copies of each row, which stand next to each other.

        Returns:
            A set with `count` times as many rows.
        """
        check_int("The count of NodeSet.repeat", count, 1)
        rows = np.repeat(np.arange(len(self)), count)
        copies = self[torch.from_numpy(rows)]
        streams = branch(copies.own_streams(), np.tile(np.arange(count), len(self)))
        return NodeSet(
            self.node_type, self.kernels, copies.rows, copies.seed, copies.times, streams
        )

    def own_streams(self) -> np.ndarray:
        if self.streams is not None:
            return self.streams
        return self.ids.numpy().view(np.uint64) * GOLDEN + derive_key(self.node_type)

    def __len__(self) -> int:
        self.kernels.resolve([self.rows])
        return len(self.rows.exact)

    def __getitem__(self, rows: Any) -> NodeSet:
        require_host(self.kernels, "Choosing rows of a NodeSet")
        chosen = row_ids(rows, len(self)).numpy()
        return NodeSet(
            self.node_type,
            self.kernels,
            Ids.of(torch.from_numpy(self.ids.numpy()[chosen])),
            rows_of(self.seed, chosen),
            rows_of(self.times, chosen),
            None if self.streams is None else self.streams[chosen],
        )

    def __repr__(self) -> str:
        return f"NodeSet({len(self)} of type {self.node_type!r})"


def rows_of(values: Tensor | None, rows: np.ndarray) -> Tensor | None:
    # By NumPy, as torch would start its own threads beside the loader's.
    return None if values is None else torch.from_numpy(values.numpy()[rows])


def branch(streams: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The random streams of children, from each one's parent and its number among its siblings."""
    return mix_all(mix_all(streams) + GOLDEN * (numbers + 1).astype(np.uint64))


def require_host(kernels: Kernels, what: str) -> None:
    if not isinstance(kernels, CpuKernels):
        raise InputError(f"{what} has no GPU kernel. Set `supports_gpu = False` on the sampler.")
