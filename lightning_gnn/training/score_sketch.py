"""Any number of scores in bounded memory, for metrics that depend on their order.

The scores of one group (such as a label's positives) are kept exactly up to `EXACT`. Past that,
the highest half stay, and each two neighbours among the rest become one that counts twice. Those
are thinned likewise in their turn, level by level. A level's thinning moves the count of scores
above any threshold by at most 2 / `EXACT` of the group, so 12 levels, which hold a billion
scores, move it by less than 5e-5. Sketches of several ranks are joined by concatenation.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torchmetrics as tm
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

EXACT = 1 << 19
_MAX_PARTS = 256  # batches that are kept apart, and counted at each update
_LEVELS = 64  # a score's code is its group times this, plus its level


class Weighted(NamedTuple):
    """Scores in ascending order, each of which stands for several."""

    scores: Tensor
    before: Tensor  # float64 [scores + 1]: the running sum of their weights

    @classmethod
    def of(cls, scores: Tensor, levels: Tensor) -> "Weighted":
        scores, order = scores.sort()
        before = scores.new_zeros(len(scores) + 1, dtype=torch.float64)
        before[1:] = levels[order]
        before[1:].exp2_().cumsum_(0)
        return cls(scores, before)

    @property
    def total(self) -> Tensor:
        return self.before[-1]

    def mean(self, values: Tensor) -> Tensor:
        """Of a value for each score."""
        return self.before.diff().dot(values.double()) / self.total

    def at_least(self, thresholds: Tensor) -> Tensor:
        """How many scores reach each threshold."""
        return self.total - self.before[torch.searchsorted(self.scores, thresholds)]

    def above(self, thresholds: Tensor) -> Tensor:
        return self.total - self.before[torch.searchsorted(self.scores, thresholds, right=True)]


class SketchedMetric(tm.Metric):
    """A metric over the scores of the positives and the negatives of one or more labels."""

    full_state_update = False
    higher_is_better = True
    sketch_scores: list[Tensor]
    sketch_codes: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sketch_scores", [], "cat")
        self.add_state("sketch_codes", [], "cat")
        self._room = 2 * EXACT
        self._thinnings = 0

    def reset(self) -> None:
        super().reset()
        self._room = 2 * EXACT
        self._thinnings = 0

    def _add_scores(self, scores: Tensor, is_positive: Tensor, label: Tensor | int = 0) -> None:
        """Call it for empty batches too, to give this rank's lists the dtype of the others'."""
        scores = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
        loses = torch.where(is_positive, -torch.inf, torch.inf).to(scores.dtype)
        self.sketch_scores.append(torch.where(scores.isnan(), loses, scores))
        self.sketch_codes.append(((2 * label + is_positive.long()) * _LEVELS).int())
        if len(self.sketch_scores) > _MAX_PARTS:
            for parts in (self.sketch_scores, self.sketch_codes):
                parts[:] = [torch.cat(parts)]
        if sum(part.shape[0] for part in self.sketch_scores) > self._room:
            self._thin()

    def _thin(self) -> None:
        scores, codes = dim_zero_cat(self.sketch_scores), dim_zero_cat(self.sketch_codes)
        self.sketch_scores, self.sketch_codes = [], []
        while True:
            crowded = (torch.bincount(codes) > EXACT).nonzero().flatten().tolist()
            if not crowded:
                break
            scores, codes = self._thinned(scores, codes, crowded[0])
        self.sketch_scores, self.sketch_codes = [scores], [codes]
        self._room = len(scores) + max(EXACT, len(scores) // 4)

    def _thinned(self, scores: Tensor, codes: Tensor, code: int) -> tuple[Tensor, Tensor]:
        is_crowded = codes == code
        ascending = scores[is_crowded].sort().values
        paired = (len(ascending) - EXACT // 2) // 2 * 2
        self._thinnings += 1  # the lower and the higher of a pair take turns, so errors cancel
        merged, kept = ascending[self._thinnings % 2 : paired : 2], ascending[paired:]
        new_codes = [codes.new_full(merged.shape, code + 1), codes.new_full(kept.shape, code)]
        others = ~is_crowded
        return torch.cat([scores[others], merged, kept]), torch.cat([codes[others], *new_codes])

    def _together(self) -> tuple[Weighted, Weighted]:
        """The positives and the negatives of all labels."""
        return _by_class(dim_zero_cat(self.sketch_scores), dim_zero_cat(self.sketch_codes))

    def _each_label(self) -> Iterator[tuple[Weighted, Weighted]]:
        scores, codes = dim_zero_cat(self.sketch_scores), dim_zero_cat(self.sketch_codes)
        labels = codes // (2 * _LEVELS)
        for places in labels.argsort().split(torch.bincount(labels).tolist()):
            yield _by_class(scores[places], codes[places])


def _by_class(scores: Tensor, codes: Tensor) -> tuple[Weighted, Weighted]:
    is_positive = codes // _LEVELS % 2 == 1
    levels = (codes % _LEVELS).to(torch.uint8)
    positives = Weighted.of(scores[is_positive], levels[is_positive])
    return positives, Weighted.of(scores[~is_positive], levels[~is_positive])
