"""Metrics of ranks. A tie counts as half a loss: a positive gets the middle of its tied places."""

from collections.abc import Sequence

import torch
import torchmetrics as tm
from torch import Tensor

from lightning_gnn.containers import plain
from lightning_gnn.errors import InputError, check_int
from lightning_gnn.training.score_sketch import SketchedMetric


class _Means(tm.Metric):
    """Named means, over all ranks."""

    full_state_update = False
    higher_is_better = True
    sums: Tensor
    count: Tensor

    def __init__(self, ks: Sequence[int], *kinds: str) -> None:
        super().__init__()
        ks = plain(ks)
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


class RankMetrics(_Means, SketchedMetric):
    """MRR and Hits@k of each positive among its own negatives, or among all of a pool.

    It is a torchmetrics metric. A tie counts as half a loss, and a positive without negatives is
    left out. Update it on empty batches too. A pool's scores take bounded memory: past 524,288
    positives or negatives on a rank, the result is within 1e-4.

    Args:
        ks: The k of each Hits@k.

    Example:
        >>> metric = lg.RankMetrics(ks=[1])
        >>> scores = torch.tensor([0.9, 0.2, 0.1, 0.7])  # two positives, then a negative of each
        >>> metric.update(scores, torch.tensor([1, 1, 0, 0]), torch.tensor([0, 1, 0, 1]))
        >>> {name: float(value) for name, value in metric.compute().items()}
        {'mrr': 0.75, 'hits@1': 0.5}
    """

    full_state_update = True  # so that calling the metric thins its scores, as `update` does

    def __init__(self, ks: Sequence[int] = (1, 3, 10)) -> None:
        super().__init__(ks, "hits")

    def compute(self) -> dict[str, Tensor]:
        """Average over the positives of all ranks since the last reset.

        Returns:
            "mrr", and "hits@k" for each k.
        """
        if not len(self.sketch_scores):
            return super().compute()
        positives, negatives = self._together()
        rivals = negatives.at_least(positives.scores)
        ranks = 1 + (rivals + negatives.above(positives.scores)) / 2
        # As OGB counts them, a hit must beat the k-th negative outright.
        columns = [1 / ranks, *(rivals < k for k in self.ks)]
        return dict(zip(self.names, map(positives.mean, columns)))

    def update(
        self, scores: Tensor, pair_labels: Tensor, pair_seed: Tensor, pooled: bool = False
    ) -> None:
        """Add the pairs of one relation from a link task's batch.

        Args:
            scores: A score for each pair. Higher is more likely.
            pair_labels: `batch.pair_labels`: 1 for a positive, and 0 for a negative.
            pair_seed: `batch.pair_seed`: the positive that each pair belongs to.
            pooled: `batch.pooled`: whether every positive is ranked against all negatives.
        """
        if pooled:
            self._add_scores(scores, pair_labels > 0)
            return
        positive = pair_labels > 0
        own, negatives = scores[positive], scores[~positive]
        owner = pair_seed[~positive]  # each negative's positive
        # Written so that NaN loses.
        lost = (~(negatives < own[owner])).double() - (negatives == own[owner]).double() / 2
        ranks = lost.new_ones(len(own)).index_add(0, owner, lost)[owner.unique()]
        self._add([1 / ranks, *(ranks <= k for k in self.ks)])


class RetrievalMetrics(_Means):
    """Means over anchors: the best positive's reciprocal rank, Recall@k and NDCG@k."""

    def __init__(self, ks: Sequence[int]) -> None:
        super().__init__(ks, "recall", "ndcg")

    def update(self, ranks: Tensor, anchor: Tensor) -> None:
        """Add each positive's rank, with the number of its anchor. These ascend from 0."""
        counts = torch.bincount(anchor)
        firsts = counts.cumsum(0) - counts
        ideal = 1 + torch.arange(len(anchor), device=anchor.device) - firsts[anchor]

        def total(values: Tensor) -> Tensor:
            return ranks.new_zeros(len(counts)).index_add(0, anchor, values.to(ranks.dtype))

        def gain(places: Tensor, k: int) -> Tensor:
            return total((places <= k) / (places.to(ranks.dtype) + 1).log2())

        best = ranks.new_zeros(len(counts)).scatter_reduce(0, anchor, 1 / ranks, "amax")
        recalls = [total(ranks <= k) / counts for k in self.ks]
        self._add([best, *recalls, *(gain(ranks, k) / gain(ideal, k) for k in self.ks)])
