"""Running an export under a Trainer, which starts the ranks and places the model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning as L
from torch import nn

from lightning_gnn.datamodule import GraphDataModule
from lightning_gnn.distributed.world import World
from lightning_gnn.errors import InputError
from lightning_gnn.loading.trainer_view import TrainerView
from lightning_gnn.nn.dense import activations

if TYPE_CHECKING:
    from lightning_gnn.inference.export import Export


class Job(L.LightningModule):
    """A subclass's `predict_step` writes to `export`."""

    export: "Export"

    def __init__(self, model: nn.Module, path: Any, tables: Sequence[str]) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch module, not {model!r:.80}.")
        if not isinstance(path, str | os.PathLike) or "://" in str(path):
            raise InputError(f"path must be a folder on this machine, not {path!r:.80}.")
        self.model, self._path, self._tables = model, Path(path).expanduser().absolute(), tables

    def run(self, data: GraphDataModule, trainer: L.Trainer | None) -> Path:
        if trainer is None and (
            World.current().size > 1 or os.environ.get("WORLD_SIZE", "1") != "1"
        ):
            raise InputError("This is one of several ranks. Give their Trainer as `trainer=`.")
        trainer = trainer or L.Trainer(devices=1, barebones=True)
        if trainer.limit_predict_batches != 1 or isinstance(trainer.limit_predict_batches, int):
            raise InputError("Every row is due. Leave out limit_predict_batches and fast_dev_run.")
        modes = {module: module.training for module in self.modules()}
        try:
            trainer.predict(self, datamodule=data, return_predictions=False)
        finally:
            activations.clear()
            if hasattr(self, "export"):
                self.export.close()
            for module, mode in modes.items():
                module.training = mode
        return self._path

    def on_predict_start(self) -> None:
        from lightning_gnn.inference.export import Export  # loads pyarrow

        world = TrainerView(self.trainer).world
        self._path = world.broadcast(self._path)  # a default name has each rank's clock in it
        self.export = Export(self._path, self._tables, world)

    def on_predict_end(self) -> None:
        self.export.finish()
