"""AUROC and average precision, in bounded memory."""

import warnings

import torch
from torch import Tensor

from lightning_gnn.training.score_sketch import SketchedMetric, Weighted


class CurveMetrics(SketchedMetric):
    """Both over all scores. With `by_label`, also their means over the labels, as OGB reports."""

    def __init__(self, by_label: bool = False) -> None:
        super().__init__()
        self.names = ["auroc", "average_precision"]
        if by_label:
            self.names += [f"macro_{name}" for name in self.names]
        self._by_label = by_label

    def update(self, scores: Tensor, y: Tensor, label: Tensor | int = 0) -> None:
        """Add scores, their truth as 0 or 1, and the number of the label that each is for."""
        self._add_scores(scores, y > 0, label)

    def compute(self) -> dict[str, Tensor]:
        values = [_areas(*self._together())]
        if self._by_label:
            # A label with one class alone has neither figure.
            each = [_areas(*two) for two in self._each_label() if two[0].total and two[1].total]
            values.append(torch.stack(each).mean(0) if each else torch.zeros_like(values[0]))
        return dict(zip(self.names, torch.cat(values)))


def _areas(positives: Weighted, negatives: Weighted) -> Tensor:
    """AUROC and average precision. One that is undefined is 0, as in torchmetrics."""
    false_positives = negatives.at_least(positives.scores)
    true_positives = positives.at_least(positives.scores)
    precision = positives.mean(true_positives / (true_positives + false_positives))
    lost = (false_positives + negatives.above(positives.scores)) / 2  # a tie is half a loss
    auroc = 1 - positives.mean(lost) / negatives.total
    if not (positives.total and negatives.total):
        warnings.warn("The evaluated seeds have one class alone, so AUROC is 0.", stacklevel=2)
    return torch.stack([auroc, precision]).nan_to_num()
