"""`predict`: a task's scores, under the user's ids and label names."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn

from lightning_gnn.datamodule import GraphDataModule
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import LabelSchema, Schema
from lightning_gnn.inference.job import ExportModule
from lightning_gnn.loading.batch import Batch
from lightning_gnn.tasks.anchor import AnchorTask
from lightning_gnn.tasks.edge import EdgeSeeded, EdgeTask
from lightning_gnn.tasks.graph import GraphTask
from lightning_gnn.tasks.link import LinkTask
from lightning_gnn.tasks.pairs import PairTask
from lightning_gnn.tasks.seeds import GRAPHS
from lightning_gnn.training.base import Predictor, short_name, typed


def predict(
    model: nn.Module,
    data: GraphDataModule,
    path: str | os.PathLike[str],
    *,
    pairs: Any = None,
    trainer: L.Trainer | None = None,
) -> Path:
    """Write the scores of the task's `predict` seeds as Parquet, sampled as in evaluation.

    Args:
        model: A ready module; or your own, whose `predict_step`, or else `forward`, gives a row of
            probabilities or values for each seed.
        data: Its task and its evaluation sampler are used.
        path: The folder to write.
        pairs: To score in place of the seeds of an edge, link or anchor task: a table with the
            columns `src` and `dst`, or `(sources, destinations)`. Both in original ids.
        trainer: Decides the devices, ranks and precision. Defaults to one device.
    """
    if not isinstance(data, GraphDataModule):
        raise InputError(f"data must be a GraphDataModule, which has the task, not {data!r:.80}.")
    task, targets = data.task, data.task.targets(data.graph)
    if isinstance(model, Predictor):
        model._check_task(task)
    if pairs is not None:
        from lightning_gnn.inference.given import pair_task  # loads pyarrow

        if not isinstance(task, EdgeSeeded | AnchorTask) or len(targets) > 1:
            raise InputError(f"pairs need an edge, link or anchor task of one relation: {targets}.")
        if data.sampler.temporal:
            raise InputError("pairs have no times, so they cannot be sampled by time.")
        if isinstance(task, EdgeTask) and data.schema.edge_feature_size(targets[0]):
            raise InputError(
                f"The model reads the features of {targets[0][1]!r}, which pairs lack. Add them to "
                "that table as edges without a label, and predict those."
            )
        data = data._with_task(pair_task(data.graph, targets[0], pairs))
    elif isinstance(task, AnchorTask):
        raise InputError("An anchor task has no scores of its own. Give `pairs`, or use `embed`.")
    known = getattr(model, "labels", {}) if isinstance(model, Predictor) else None
    labelled = not isinstance(task, LinkTask | AnchorTask)
    targets = [GRAPHS] if isinstance(task, GraphTask) else targets
    labels = {t: _label(data.schema, t, known) if labelled else None for t in targets}
    return _Predict(model, path, labels).run(data, trainer)


def _label(schema: Schema, target: Any, known: Mapping[Any, Any] | None) -> LabelSchema | None:
    """A ready module knows its own, which a newer graph may lack."""
    if known is not None:
        return known.get("graphs" if target == GRAPHS else target)
    tables: Any = {**schema.nodes, **schema.edges, GRAPHS: schema.graphs}
    return tables[target].label


class _Predict(ExportModule):
    def __init__(self, model: nn.Module, path: Any, labels: dict[Any, LabelSchema | None]) -> None:
        self._names = {target: short_name(target, list(labels)) for target in labels}
        super().__init__(model, path, list(self._names.values()))
        self._labels = labels

    def predict_step(self, batch: Batch, index: int) -> None:
        scores = self._scores(batch, index)
        for target, seeds in batch._seeds.ids.items():
            rows = scores.get("graphs" if target == GRAPHS else target, scores.get(target))
            if not isinstance(rows, Tensor) or rows.shape[:1] != seeds.shape:
                given = getattr(rows, "shape", scores)
                raise InputError(
                    f"The model must give a row for each of the {len(seeds)} seeds of "
                    f"{self._names[target]!r}, as a tensor, not {given!r:.80}."
                )
            columns = self._ids(batch, target, seeds) | _named(rows, self._labels[target])
            self.export.write(self._names[target], columns)

    def _scores(self, batch: Batch, index: int) -> dict[Any, Any]:
        step = getattr(self.model, "predict_step", None)
        if isinstance(self.model, Predictor) and step.__module__.startswith("lightning_gnn."):
            return self.model._predict(batch)
        if step is None:
            return typed(self.model(batch), self._labels)
        found = step(*(batch, index)[: len(inspect.signature(step).parameters)])
        return typed(found.get("scores", found) if isinstance(found, dict) else found, self._labels)

    def _ids(self, batch: Batch, target: Any, seeds: Tensor) -> dict[str, Any]:
        graph, task = batch.graph, self.trainer.datamodule.task  # type: ignore[attr-defined]
        if target == GRAPHS:
            return {"id": graph.original_graph_ids(seeds)}
        if isinstance(target, str):
            return {"id": graph.original_ids(seeds, target)}
        rows = seeds if isinstance(task, PairTask) else graph.original_edge_ids(seeds, target)
        outputs, pairs = batch._seeds.outputs, batch._seeds.pairs[target].rows
        src, dst = (graph.original_ids(outputs[t][at], t) for t, at in zip(target[::2], pairs))
        return {"row": rows, "src": src, "dst": dst}


def _named(rows: Tensor, label: LabelSchema | None) -> dict[str, Any]:
    import pyarrow as pa

    if label and label.kind == "class" and rows.dim() == 1 and not rows.is_floating_point():
        return {"prediction": pa.array(label.classes or range(label.size)).take(rows.cpu().numpy())}
    rows = rows.to("cpu", torch.promote_types(rows.dtype, torch.float32))
    rows = rows.flatten(1) if rows.dim() > 1 else rows[:, None]
    if not label or label.size != rows.shape[1] or label.kind == "regression":
        name = "prediction" if label and label.kind == "regression" else "score"
        return {name: rows[:, 0] if rows.shape[1] == 1 else rows}
    classes = label.classes or range(label.size)
    if label.kind == "class":
        chosen = pa.array(classes).take(rows.argmax(1).numpy())
    else:
        marks = (rows > 0.5).numpy()
        offsets = np.concatenate([[0], marks.sum(1).cumsum()])
        chosen = pa.ListArray.from_arrays(offsets, pa.array(classes).take(marks.nonzero()[1]))
    return {"prediction": chosen} | {f"score_{c}": v for c, v in zip(classes, rows.T.contiguous())}
