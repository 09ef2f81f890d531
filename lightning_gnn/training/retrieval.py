"""Ranking anchors' positives among all candidates, which stream past and are never kept."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.distributed.world import World

MAX_ANCHORS = 1 << 16  # over all ranks, for one pass over the candidates
TILE = 1 << 22  # scores at once
# Equal nodes can get embeddings that differ by rounding, and must still tie.
TIE = 1e-6


class Ranking:
    """Collects anchors, and then counts the candidates that beat each of their positives."""

    def __init__(self) -> None:
        self.num_anchors = 0  # over all ranks
        self._parts: list[tuple[Tensor, ...]] = []
        self._mine = 0

    @property
    def is_full(self) -> bool:
        return self.num_anchors >= MAX_ANCHORS

    def add(self, ids: Tensor, rows: Tensor, owner: Tensor, scores: Tensor, total: int) -> None:
        """One batch's anchors, and for each positive, ascending by anchor, which and its score."""
        self._parts.append((ids, rows.detach(), owner + self._mine, scores.detach()))
        self._mine += len(ids)
        self.num_anchors += total

    def finish(
        self,
        candidates: Iterable[tuple[Tensor, Tensor]],
        known: Callable[[np.ndarray, np.ndarray], np.ndarray],
        world: World,
        width: int,
    ) -> tuple[Tensor, Tensor]:
        """Collective. This rank's positives' ranks, from 1, and their anchors.

        Each rank gives its share of the candidates' ids and rows, at most `width` at once. `known`
        pairs do not compete; all ranks call it equally often.
        """
        mine = [torch.cat(each) for each in zip(*self._parts)]
        device, everyone = mine[1].device, world.gather([part.cpu() for part in mine])
        firsts = np.cumsum([0, *(len(theirs[0]) for theirs in everyone)])
        owner = torch.cat([theirs[2] + int(first) for theirs, first in zip(everyone, firsts)])
        ids, rows, scores = (torch.cat([theirs[i] for theirs in everyone]) for i in (0, 1, 3))
        rows, scores = rows.to(device), scores.to(device)
        halves = torch.zeros(len(owner), dtype=torch.int64, device=device)
        for others, other_rows in candidates:
            for start in range(0, len(owner), size := max(TILE // width, 1)):
                part, (low, high) = slice(start, start + size), owner[start : start + size][[0, -1]]
                theirs = rows[low : high + 1] @ other_rows.T
                excluded = known(ids[low : high + 1].numpy(), others.cpu().numpy())
                theirs[tuple(torch.from_numpy(excluded).to(device))] = -torch.inf
                lead = scores[part, None] - theirs[(owner[part] - low).to(device)]
                # Written so that NaN loses.
                halves[part] += 2 * (~(lead > TIE)).sum(1) - (lead.abs() <= TIE).sum(1)
        before = sum(len(theirs[2]) for theirs in everyone[: world.rank])
        beaten = world.sum(halves)[before : before + len(mine[2])] / 2
        return 1 + beaten.double() + _place_among_own(mine[2], mine[3]), mine[2]


def _place_among_own(owner: Tensor, scores: Tensor) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    order = order[owner[order].argsort(stable=True)]
    return order.argsort() - torch.searchsorted(owner, owner)
