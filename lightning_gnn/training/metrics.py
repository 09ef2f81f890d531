"""The loss and the metrics for each kind of label."""

import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import Tensor, nn

from lightning_gnn.graph.schema import LabelSchema


def losses(label: LabelSchema, logits: Tensor, y: Tensor) -> Tensor:
    """One leading row for each seed."""
    logits = _widen(logits)
    if label.kind == "class":
        return F.cross_entropy(logits, y, reduction="none")
    y = y.reshape(logits.shape).to(logits.dtype)
    if label.kind == "multilabel":
        return F.binary_cross_entropy_with_logits(logits, y, reduction="none")
    return F.mse_loss(logits, y, reduction="none")


def predictions(label: LabelSchema, logits: Tensor) -> Tensor:
    """Probabilities, or the values of a regression: [seeds, label.size]."""
    logits = _widen(logits)
    if label.kind == "regression":
        return logits
    return logits.softmax(1) if label.kind == "class" else logits.sigmoid()


class Scores(nn.Module):
    """The metrics of one label, over all ranks' seeds, however few a rank has."""

    def __init__(self, label: LabelSchema) -> None:
        super().__init__()
        self._label = label
        self._binary = label.kind == "class" and label.size == 2
        self.metrics = nn.ModuleDict(_metrics(label))

    def update(self, predicted: Tensor, y: Tensor) -> None:
        """Call it for empty batches too: they give a rank's lists the dtype of the others'."""
        if self._binary:
            predicted = predicted[:, 1]
        elif self._label.kind == "class":
            predicted = predicted.argmax(1)
        else:
            y = y.reshape(predicted.shape)
            y = y.long() if self._label.kind == "multilabel" else y.to(predicted.dtype)
            predicted, y = predicted.flatten(), y.flatten()
        for metric in self._each().values():
            metric.update(predicted, y)

    def finish(self) -> dict[str, Tensor]:
        """Collective. The scores since the last call."""
        scores = {name: metric.compute() for name, metric in self._each().items()}
        self.reset()
        return scores

    def reset(self) -> None:
        for metric in self._each().values():
            metric.reset()

    def _each(self) -> dict[str, tm.Metric]:
        return {name: m for name, m in self.metrics.items() if isinstance(m, tm.Metric)}


class _Accuracy(tm.MeanMetric):
    """torchmetrics' own accuracy cannot take an empty batch."""

    def update(self, predicted: Tensor, y: Tensor) -> None:  # type: ignore[override]
        super().update((predicted.round() if predicted.is_floating_point() else predicted) == y)


def _metrics(label: LabelSchema) -> dict[str, tm.Metric]:
    if label.kind == "regression":
        return {"mae": tm.MeanAbsoluteError(), "rmse": tm.MeanSquaredError(squared=False)}
    if label.kind == "class" and label.size != 2:
        return {"accuracy": _Accuracy()}
    # A multi-label row counts as one binary decision for each label: the micro average.
    return {
        "accuracy": _Accuracy(),
        "auroc": tm.classification.BinaryAUROC(validate_args=False),
        "average_precision": tm.classification.BinaryAveragePrecision(validate_args=False),
        "f1": tm.classification.BinaryF1Score(validate_args=False),
    }


def _widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
