"""This process's place among the ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_gnn.errors import InputError


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> World:
        """The world of the default process group, or a single process if there is none."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def share(self, start: int, stop: int) -> tuple[int, int]:
        """This rank's part of a range. Parts differ in length by at most one."""
        each, extra = divmod(stop - start, self.size)
        first = start + self.rank * each + min(self.rank, extra)
        return first, first + each + (self.rank < extra)

    def gather(self, value: Any) -> list[Any]:
        """Collective. Every rank's value, which must be on the host, by rank."""
        everyone = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, value)
        return everyone

    def broadcast(self, value: Any) -> Any:
        """Collective. Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """Collective. Sum a tensor over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def check_agreement(self, settings: Mapping[str, Any]) -> None:
        """Collective. Raise on every rank unless all have the same settings."""
        everyone = self.gather(dict(settings))
        for name, first in everyone[0].items():
            for rank, other in enumerate(everyone):
                if other[name] != first:
                    raise InputError(
                        f"The ranks disagree on {name}: rank 0 has {first!r} and rank {rank} has "
                        f"{other[name]!r}. Give every rank the same dataset and options."
                    )
