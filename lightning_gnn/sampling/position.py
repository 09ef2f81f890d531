"""A batch's place in the run, from which all of its randomness follows."""

from dataclasses import dataclass

import numpy as np

from lightning_gnn.kernels.cpu.rng import derive_key


@dataclass(frozen=True)
class Position:
    """A place in the run. Evaluation has no epoch and step, so a score depends on no batch size."""

    seed: int
    epoch: int | None = None
    step: int = 0
    num_steps: int = 0  # in an epoch

    @property
    def parts(self) -> tuple[int | str, ...]:
        if self.epoch is None:
            return (self.seed, "evaluate")
        return (self.seed, "train", self.epoch, self.step)

    def key(self, *purpose: int | str) -> np.uint64:
        return derive_key(*self.parts, *purpose)
