"""What the sampling loop asks of a sampler."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import EdgeStore
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.rng import derive_key
from lightning_gnn.kernels.interface import EdgeMask, Ids, Kernels, PendingSample


@dataclass(frozen=True)
class Position:
    """A place in the run. Evaluation has no epoch and step, so a score depends on no batch size."""

    seed: int
    epoch: int | None = None
    step: int = 0
    num_steps: int = 0  # in an epoch

    @property
    def parts(self) -> tuple[int | str, ...]:
        when = ("evaluate",) if self.epoch is None else ("train", self.epoch, self.step)
        return (self.seed, *when)

    def key(self, *purpose: int | str) -> np.uint64:
        return derive_key(*self.parts, *purpose)


@dataclass(frozen=True)
class HopRequest:
    """One relation in one hop. A node's edges must depend on the position and its id alone."""

    position: Position
    hop: int
    relation: Relation  # as messages flow
    store: EdgeStore
    edge_mask: EdgeMask
    frontier: Ids
    times: np.ndarray | None  # each frontier node's cut-off, for a temporal sampler
    kernels: Kernels
    pool: BufferPool

    @property
    def key(self) -> np.uint64:
        return self.position.key(self.hop, *self.relation)


Draw = Callable[[HopRequest], PendingSample]
