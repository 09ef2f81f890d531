"""The ready LightningModule for node tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Schema
from lightning_gnn.loading.batch import Batch
from lightning_gnn.nn.dense import activations
from lightning_gnn.nn.stack import GNN
from lightning_gnn.training.metrics import Scores, losses, predictions


class NodePredictor(L.LightningModule):
    """Classifies nodes (binary, multi-class or multi-label) or regresses them, as their label says.

    It is a `GNN` with a linear head, trained by Adam. It logs `train/loss`, and `val/` and `test/`
    loss and metrics; with several targets, the metrics are named like `val/paper/accuracy`.

    Args:
        schema: `dm.schema`.
        layer: "sage", "gcn", "gat" or "gin".
        target: The task's node type or types. Defaults to every type that has labels.
        **options: For `lightning_gnn.nn.GNN`, such as `hidden_size`, `num_layers` and `dropout`.
    """

    def __init__(
        self,
        schema: Schema | Mapping[str, Any],
        layer: str = "sage",
        *,
        target: str | Sequence[str] | None = None,
        lr: float = 0.003,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        schema = schema if isinstance(schema, Schema) else Schema.from_dict(schema)
        for option, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not isinstance(value, int | float) or not value >= 0:
                raise InputError(f"{option} must be a number of at least 0, not {value!r}.")
        labelled = [name for name, node in schema.nodes.items() if node.label]
        targets = [target] if isinstance(target, str) else list(target or labelled)
        if not targets:
            raise InputError("No node type has labels. Set `label` in the spec, or give `y=`.")
        self.labels = {name: schema.label(name) for name in sorted(targets)}
        # Plain types, so that the checkpoint loads with `weights_only=True`.
        settings = {"layer": layer, "target": targets, "lr": lr, "weight_decay": weight_decay}
        self.save_hyperparameters({**settings, **options})
        self.hparams["schema"] = schema.to_dict()  # set apart, so that loggers do not get it
        self.gnn = GNN(schema, layer, **options)
        self.heads = nn.ModuleList(
            nn.Linear(self.gnn.out_size, y.size) for y in self.labels.values()
        )
        self.scores = nn.ModuleList(Scores(label) for label in self.labels.values())

    def forward(self, batch: Batch) -> Any:
        """The seeds' logits, or a regression's values."""
        return self.gnn.schema.unwrap(self._logits(batch))

    def training_step(self, batch: Batch, _: int) -> Tensor:
        loss = self._loss(batch, self._logits(batch))
        self._log_loss("train", loss, batch)
        return loss

    def validation_step(self, batch: Batch, _: int) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Batch, _: int) -> None:
        self._evaluate("test", batch)

    def predict_step(self, batch: Batch, _: int) -> dict[str, Any]:
        """The seeds' original `ids`, and as `scores` their probabilities or regressed values."""
        logits = self._logits(batch)
        seeds = self._typed(batch.seeds)
        ids = {name: batch.graph.original_ids(seeds[name], name) for name in seeds}
        scores = {name: predictions(self.labels[name], logits[name]) for name in seeds}
        return {"ids": self.gnn.schema.unwrap(ids), "scores": self.gnn.schema.unwrap(scores)}

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        lr, weight_decay = self.hparams["lr"], self.hparams["weight_decay"]
        return torch.optim.Adam(self.parameters(), lr=lr, weight_decay=weight_decay)

    def metric_names(self, split: str) -> list[str]:
        """What is logged for "val" or "test", where the task has all of this model's targets."""
        scores = self._scores().items()
        names = [_name(split, t, metric, len(scores)) for t, s in scores for metric in s.metrics]
        return [f"{split}/loss", *names]

    def setup(self, stage: str) -> None:
        for scores in self._scores().values():
            scores.reset()  # an interrupted evaluation may have left seeds in them
        self._scored: set[str] = set()

    def teardown(self, stage: str) -> None:
        activations.clear()

    def _typed(self, value: Any) -> dict[str, Any]:
        return value if isinstance(value, dict) else dict.fromkeys(self.labels, value)

    def _scores(self) -> dict[str, Any]:
        return dict(zip(self.labels, self.scores))

    def _logits(self, batch: Batch) -> dict[str, Tensor]:
        for name in set(self._typed(batch.seeds)) - set(self.labels):
            raise InputError(
                f"The seeds are of type {name!r}, but the model predicts {list(self.labels)}."
                " Give both the same `target`."
            )
        h = self._typed(self.gnn(batch))
        return {name: head(h[name].relu()) for name, head in zip(self.labels, self.heads)}

    def _loss(self, batch: Batch, logits: dict[str, Tensor]) -> Tensor:
        if batch.y is None:
            raise InputError("This dataset's seeds have no labels, so it can only be predicted on.")
        y = self._typed(batch.y)
        # A head whose type has no seeds gets zero rows, which keeps it in DDP's reduction.
        return batch.mean(
            {t: losses(self.labels[t], v, y[t]) if t in y else v for t, v in logits.items()}
        )

    def _evaluate(self, split: str, batch: Batch) -> None:
        logits = self._logits(batch)
        self._log_loss(split, self._loss(batch, logits), batch)
        for name, y in self._typed(batch.y).items():
            self._scores()[name].update(predictions(self.labels[name], logits[name]), y)
            self._scored.add(name)

    def _log_loss(self, split: str, loss: Tensor, batch: Batch) -> None:
        size = batch.global_batch_size
        self.log(
            f"{split}/loss",
            loss,
            True,
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            batch_size=size,
        )

    def _log_scores(self, split: str) -> None:
        for name in sorted(self._scored):
            for metric, value in self._scores()[name].finish().items():
                # Equal on all ranks already. "max" keeps it exact, and Lightning from warning.
                shown = metric in ("accuracy", "auroc", "mae")
                key = _name(split, name, metric, len(self._scored))
                self.log(key, value, shown, sync_dist=True, reduce_fx="max")
        self._scored.clear()


def _name(split: str, node_type: str, metric: str, num_targets: int) -> str:
    return f"{split}/{node_type}/{metric}" if num_targets > 1 else f"{split}/{metric}"
