"""The loss and the metrics for each kind of label."""

import warnings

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
        """Call it for empty batches too."""
        if self._binary:
            predicted = predicted[:, 1]
        elif self._label.kind == "class":
            predicted = predicted.argmax(1)
        else:
            y = y.reshape(predicted.shape)
            y = y.long() if self._label.kind == "multilabel" else y.to(predicted.dtype)
            predicted, y = predicted.flatten(), y.flatten()
        for metric in self._each().values():
            # Counting metrics reject an empty batch. Those that keep lists need it, to give this
            # rank's lists the dtype of the others'.
            if len(y) or isinstance(metric, tm.classification.BinaryPrecisionRecallCurve):
                metric.update(predicted, y)

    def finish(self) -> dict[str, Tensor]:
        """Collective. The scores since the last call."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*called before the ``update``")  # on an empty rank
            scores = {name: metric.compute() for name, metric in self._each().items()}
        self.reset()
        return scores

    def reset(self) -> None:
        for metric in self._each().values():
            metric.reset()

    def _each(self) -> dict[str, tm.Metric]:
        return {name: m for name, m in self.metrics.items() if isinstance(m, tm.Metric)}


def _metrics(label: LabelSchema) -> dict[str, tm.Metric]:
    if label.kind == "regression":
        return {"mae": tm.MeanAbsoluteError(), "rmse": tm.MeanSquaredError(squared=False)}
    if label.kind == "class" and label.size != 2:
        return {
            "accuracy": tm.classification.MulticlassAccuracy(
                max(label.size, 2), average="micro", validate_args=False
            )
        }
    # A multi-label row counts as one binary decision for each label: the micro average.
    return {
        "accuracy": tm.classification.BinaryAccuracy(validate_args=False),
        "auroc": tm.classification.BinaryAUROC(validate_args=False),
        "average_precision": tm.classification.BinaryAveragePrecision(validate_args=False),
        "f1": tm.classification.BinaryF1Score(validate_args=False),
    }


def _widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
