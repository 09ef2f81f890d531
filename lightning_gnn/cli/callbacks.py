"""The callbacks of `fit`."""

from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint

from lightning_gnn.cli.config import BUILD_OPTIONS, MACHINE_OPTIONS
from lightning_gnn.cli.own_parts import TARGET, names_code, with_notes
from lightning_gnn.graph.graph import Graph

CONFIG_KEY = "lightning_gnn_config"
# What a checkpoint passes on. Not the Trainer's arguments: they can name code to run.
SAVED_SECTIONS = ("data", "task", "sampler", "model", "seed")


class CarryConfig(L.Callback):
    """Puts the configuration into checkpoints, and its overrides onto a restored optimiser."""

    def __init__(self, config: dict[str, Any], graph: Graph) -> None:
        saved = {section: config[section] for section in SAVED_SECTIONS}
        # These and the placement belong to this machine.
        data = {k: v for k, v in config["data"].items() if k not in MACHINE_OPTIONS}
        if graph.path and any(names_code(data[key]) for key in ("source", *BUILD_OPTIONS)):
            # The code has done its work, so the checkpoint can name the finished dataset.
            data |= dict.fromkeys(BUILD_OPTIONS) | {"source": str(graph.path.parents[1])}
        saved["data"] = data | {"placement": {}}
        self._saved = with_notes(saved)
        self._has_ready_module = TARGET not in config["model"]

    def on_save_checkpoint(self, trainer: L.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[CONFIG_KEY] = {**self._saved, "precision": trainer.precision}

    def on_train_start(self, trainer: L.Trainer, _: Any) -> None:
        if not self._has_ready_module:
            return
        for group in trainer.optimizers[0].param_groups:
            group.update({key: self._saved["model"][key] for key in ("lr", "weight_decay")})


class SaveLast(Checkpoint):
    """Saves after each epoch, every so many steps, and at the very step at which a run stops.

    Saved any later, a run that stops in mid-epoch would resume at the next epoch.
    """

    def __init__(self, path: Path, every: int | None) -> None:
        self._path = str(path)
        self._every = every
        self._step = 0
        self._stopped = False

    def setup(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._stopped = False

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        stepped = trainer.global_step != self._step
        self._step = trainer.global_step
        self._stopped = trainer.should_stop or trainer.global_step == trainer.max_steps
        is_time = self._every and stepped and trainer.global_step % self._every == 0
        # Resumed from the last batch, a run would skip that epoch's validation.
        if self._stopped or (is_time and not trainer.is_last_batch):
            self._save(trainer)

    def on_validation_end(self, trainer: L.Trainer, _: Any) -> None:
        stopping = self._stopped or trainer.should_stop
        if stopping and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._stopped = True
            self._save(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, _: Any) -> None:
        if not self._stopped:
            self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        if not getattr(trainer, "fast_dev_run", False):
            trainer.save_checkpoint(self._path)
