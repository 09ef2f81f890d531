"""Metrics of ranks. A tie counts as half a loss: a positive gets the middle of its tied places."""

from collections.abc import Sequence

import torch
import torchmetrics as tm
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from lightning_gnn.errors import InputError, check_int


class _Means(tm.Metric):
    """Named means, over all ranks."""

    full_state_update = False
    higher_is_better = True
    sums: Tensor
    count: Tensor

    def __init__(self, ks: Sequence[int], *kinds: str) -> None:
        super().__init__()
        if not isinstance(ks, list | tuple):
            raise InputError(f"ks must be a list such as [1, 10], not {ks!r}.")
        self.ks = sorted({check_int("Each of ks", k, 1) for k in ks})
        self.names = ["mrr", *(f"{kind}@{k}" for kind in kinds for k in self.ks)]
        self.add_state("sums", torch.zeros(len(self.names), dtype=torch.float64), "sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), "sum")

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.sums / self.count))

    def _add(self, columns: list[Tensor]) -> None:
        self.sums += torch.stack([column.sum(dtype=torch.float64) for column in columns])
        self.count += len(columns[0])


class RankMetrics(_Means):
    """MRR and Hits@k of each positive among its own negatives, or among all of a pool. One with
    none is left out. Update it on empty batches too.
    """

    pool: list[Tensor]

    def __init__(self, ks: Sequence[int] = (1, 3, 10)) -> None:
        super().__init__(ks, "hits")
        self.add_state("pool", [], "cat")

    def compute(self) -> dict[str, Tensor]:
        if not len(self.pool):
            return super().compute()
        scores, labels = dim_zero_cat(self.pool).view(-1, 2).T
        own, theirs = scores[labels > 0], scores[labels == 0].nan_to_num(torch.inf).sort().values
        below, up_to = (
            torch.searchsorted(theirs, own.nan_to_num(-torch.inf), right=r) for r in (False, True)
        )
        ranks = 1 + len(theirs) - (below + up_to).double() / 2
        # As OGB counts them, a hit must beat the k-th negative outright.
        columns = [1 / ranks, *(len(theirs) - below < k for k in self.ks)]
        return dict(zip(self.names, (column.double().mean() for column in columns)))

    def update(
        self, scores: Tensor, pair_labels: Tensor, pair_seed: Tensor, pooled: bool = False
    ) -> None:
        """A score for each pair of one relation, in a link task's batch; and `batch.pooled`."""
        if pooled:
            self.pool.append(torch.stack([scores.double(), pair_labels.double()], 1).flatten())
            return
        positive = pair_labels > 0
        owner, theirs, own = pair_seed[~positive], scores[~positive], scores[positive]
        # Written so that NaN loses.
        lost = (~(theirs < own[owner])).double() - (theirs == own[owner]).double() / 2
        ranks = lost.new_ones(len(own)).index_add(0, owner, lost)[owner.unique()]
        self._add([1 / ranks, *(ranks <= k for k in self.ks)])


class RetrievalMetrics(_Means):
    """Means over anchors: the best positive's reciprocal rank, Recall@k and NDCG@k."""

    def __init__(self, ks: Sequence[int]) -> None:
        super().__init__(ks, "recall", "ndcg")

    def update(self, ranks: Tensor, anchor: Tensor) -> None:
        """Each positive's rank, and its anchor, ascending from 0."""
        counts = torch.bincount(anchor)
        ideal = (
            1
            + torch.arange(len(anchor), device=anchor.device)
            - (counts.cumsum(0) - counts)[anchor]
        )

        def total(values: Tensor) -> Tensor:
            return ranks.new_zeros(len(counts)).index_add(0, anchor, values.to(ranks.dtype))

        def gain(places: Tensor, k: int) -> Tensor:
            return total((places <= k) / (places.to(ranks.dtype) + 1).log2())

        best = ranks.new_zeros(len(counts)).scatter_reduce(0, anchor, 1 / ranks, "amax")
        recalls = [total(ranks <= k) / counts for k in self.ks]
        self._add([best, *recalls, *(gain(ranks, k) / gain(ideal, k) for k in self.ks)])
