"""What a loader needs to know of the Trainer, and what holds without one."""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from lightning_gnn.distributed.group import CooperativeGroup
from lightning_gnn.distributed.strategy import CooperativeDDPStrategy
from lightning_gnn.distributed.world import World

_TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


class TrainerView:
    """A DataModule keeps its Trainer after a run, so most answers are for a running one only."""

    def __init__(self, trainer: L.Trainer | None) -> None:
        self._trainer = trainer
        self.running = (
            trainer if trainer and trainer.state.status == TrainerStatus.RUNNING else None
        )

    @property
    def world(self) -> World:
        run = self.running
        return World(run.global_rank, run.world_size) if run else World.current()

    @property
    def local_processes(self) -> int:
        return self.running.num_devices if self.running else 1

    @property
    def device(self) -> torch.device | None:
        return self.running.strategy.root_device if self.running else None

    @property
    def float_dtype(self) -> torch.dtype | None:
        return _TRUE_PRECISIONS.get(self.running.precision, torch.float32) if self.running else None

    @property
    def group(self) -> CooperativeGroup | None:
        strategy = self._trainer and self._trainer.strategy
        return strategy.group if isinstance(strategy, CooperativeDDPStrategy) else None

    @property
    def steps_done(self) -> int | None:
        """In this epoch of a fit, also one that was interrupted."""
        if not self._trainer or self._trainer.state.fn != TrainerFn.FITTING:
            return None
        progress: Any = self._trainer.fit_loop.epoch_loop.batch_progress.current
        return progress.processed

    def end_restart(self) -> None:
        """Have the epoch that follows a checkpoint's own counted as a new one.

        Lightning takes it for one that has begun, if resumed from an epoch's last batch, or from
        its end under `max_steps`. It skips hooks or epochs, and later checkpoints replay batches.
        """
        if not self.running or not (loop := self.running.fit_loop).epoch_loop.restarting:
            return
        epochs: Any = loop.epoch_progress.total
        if epochs.processed == epochs.ready:
            if loop.restarted_on_epoch_end:
                loop.epoch_progress.increment_completed()
            loop.reset_restart_stage()
            # Only from a batch's end does a restart clear the count of batches by itself.
            loop.epoch_loop.restarting = loop.epoch_loop.restarted_on_train_batch_end

    @property
    def lazy_features(self) -> set[str]:
        """Those that the model reads straight from the store, as it can alone on the CPU."""
        if not self.running or self.device != torch.device("cpu") or self.group:
            return set()
        modules = self.running.lightning_module.modules()
        return {name for module in modules for name in getattr(module, "lazy_features", ())}
