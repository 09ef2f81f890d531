"""The loss and the metrics for each kind of label and task."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import Tensor, nn

from lightning_gnn.graph.schema import LabelSchema
from lightning_gnn.training.ranks import RankMetrics, RetrievalMetrics

_KEEP_LISTS = (tm.classification.BinaryPrecisionRecallCurve, RankMetrics)


def losses(label: LabelSchema, logits: Tensor, y: Tensor) -> Tensor:
    """The unreduced loss, with one leading row for each seed."""
    logits = widen(logits)
    if label.kind == "class":
        return F.cross_entropy(logits, y, reduction="none")
    y = y.reshape(logits.shape).to(logits.dtype)
    if label.kind == "multilabel":
        return F.binary_cross_entropy_with_logits(logits, y, reduction="none")
    return F.mse_loss(logits, y, reduction="none")


def predictions(label: LabelSchema, logits: Tensor) -> Tensor:
    """Probabilities, or the values of a regression: [seeds, label.size]."""
    logits = widen(logits)
    if label.kind == "regression":
        return logits
    return logits.softmax(1) if label.kind == "class" else logits.sigmoid()


class Scores(nn.Module):
    """The metrics of one target, over all ranks' seeds, however few a rank has.

    `arguments` turns those of `update` into each metric's.
    """

    def __init__(self, metrics: dict[str, tm.Metric], arguments: Callable[..., Any]) -> None:
        super().__init__()
        self.metrics = nn.ModuleDict(metrics)
        self.count = tm.SumMetric()
        self.names = [name for k, m in metrics.items() for name in getattr(m, "names", [k])]
        self._each = metrics
        self._arguments = arguments

    def update(self, *values: Any) -> None:
        """Add a batch. Call it for empty batches too."""
        self.count.update(len(values[0]))
        for name, metric in self._each.items():
            # Counting metrics reject an empty batch. Those that keep lists need it, to give this
            # rank's lists the dtype of the others'.
            if len(values[0]) or isinstance(metric, _KEEP_LISTS):
                metric.update(*self._arguments(name, *values))

    def finish(self) -> dict[str, Tensor]:
        """Collective. The scores since the last call; none if no rank has had a seed."""
        scores: dict[str, Tensor] = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*called before the ``update``")  # on an empty rank
            if self.count.compute():
                for name, metric in self._each.items():
                    value = metric.compute()
                    scores |= value if isinstance(value, dict) else {name: value}
        self.reset()
        if "mrr" in scores and scores["mrr"].isnan():  # no positive had a negative
            return dict.fromkeys(scores, scores["mrr"])
        return scores

    def reset(self) -> None:
        for metric in (self.count, *self._each.values()):
            metric.reset()


def label_scores(label: LabelSchema) -> Scores:
    """The metrics of a label. They take `predictions` and labels."""
    return Scores(_metrics(label), partial(_label_arguments, label))


def link_scores(ks: Sequence[int]) -> Scores:
    """The metrics of links. They take what `RankMetrics` does, with logits as the scores."""
    metrics: dict[str, tm.Metric] = {
        "auroc": tm.classification.BinaryAUROC(validate_args=False),
        "average_precision": tm.classification.BinaryAveragePrecision(validate_args=False),
        "ranks": RankMetrics(ks),
    }
    return Scores(metrics, _link_arguments)


def retrieval_scores(ks: Sequence[int]) -> Scores:
    return Scores({"ranks": RetrievalMetrics(ks)}, _as_given)


def _as_given(_: str, *values: Tensor) -> tuple[Tensor, ...]:
    return values


def _link_arguments(name: str, logits: Tensor, y: Tensor, *more: Any) -> tuple[Any, ...]:
    if name == "ranks":
        return logits, y, *more
    # Into (0, 1) in the same order. A sigmoid would round all large logits to one tie.
    return F.softsign(logits.double()) / 2 + 0.5, y.long()


def _label_arguments(
    label: LabelSchema, _: str, predicted: Tensor, y: Tensor
) -> tuple[Tensor, ...]:
    if label.kind == "class":
        return predicted[:, 1] if label.size == 2 else predicted.argmax(1), y
    y = y.long() if label.kind == "multilabel" else y.to(predicted.dtype)
    return predicted.flatten(), y.flatten()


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


def widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
