"""What Lightning's checkpoints lack for a resumed fit to equal an uninterrupted one."""

import warnings
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from lightning_gnn import private_apis
from lightning_gnn.distributed.world import World
from lightning_gnn.lightning_glue.checkpoint_files import save_by_renaming
from lightning_gnn.lightning_glue.random_state import get_random_state, set_random_state
from lightning_gnn.lightning_glue.stacking import accept_separate_states
from lightning_gnn.lightning_glue.stopping import TERMINATED

RESUME_KEY = "lightning_gnn_resume"


class ExactResume(L.Callback):
    """Makes `fit(ckpt_path=...)` take the very steps of an uninterrupted run.

    It saves each rank's random state, runs a validation or a `ReduceLROnPlateau` update that was
    due at the save, keeps a run stopped that had stopped early, and has checkpoints written beside
    their target and renamed.

    A `GraphDataModule` and the ready modules add it by themselves. You need it only if the Trainer
    gets a module of your own and bare loaders.

    Example:
        >>> trainer = L.Trainer(callbacks=[lg.ExactResume()])
    """

    def __init__(self) -> None:
        self._reset()

    @classmethod
    def add_to(cls, trainer: L.Trainer) -> None:
        """Give a Trainer one, from the `setup` of a DataModule or a module.

        Args:
            trainer: The running Trainer. Nothing is added if it has one.
        """
        save_by_renaming(trainer)
        callbacks = private_apis.live_callbacks(trainer)
        if not any(isinstance(callback, cls) for callback in callbacks):
            callbacks.insert(0, cls())  # so that it restores before another one draws or saves

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        save_by_renaming(trainer)
        self._reset()

    def _reset(self) -> None:
        self._loaded: dict[str, Any] | None = None  # until the fit has started
        self._random_state: dict[str, Any] | None = None  # to restore at the next hook
        self._before_validation: dict[str, Any] | None = None  # the random state, during one
        self._in_resumed_epoch = False
        self._has_failed = False

    # Saving

    def on_validation_start(self, trainer: L.Trainer, _: Any) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._restore_random_state(trainer)
            self._before_validation = get_random_state(trainer.strategy.root_device)

    def on_validation_epoch_end(self, *_: Any) -> None:
        self._before_validation = None

    def on_exception(self, trainer: L.Trainer, _: Any, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = TERMINATED  # Lightning's has none, which reports success
        else:
            self._has_failed = True

    def on_save_checkpoint(self, trainer: L.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        """Collective, like `Trainer.save_checkpoint`."""
        if self._has_failed:  # in mid-step, and perhaps on this rank alone
            return
        world = World.current() if trainer.world_size > 1 else World()
        mine = self._before_validation or get_random_state(trainer.strategy.root_device)
        saved: dict[str, Any] = {"random states": world.gather(mine)}
        if trainer.state.fn == TrainerFn.FITTING and trainer.state.status != TrainerStatus.FINISHED:
            is_validating = self._before_validation is not None
            saved |= {
                "metrics": _logged_numbers(trainer),
                "validation is due": is_validating or private_apis.validates_next(trainer),
                "plateau update is due": private_apis.is_ending_a_whole_epoch(trainer),
                "batches per step": trainer.accumulate_grad_batches,
                "is accumulating": private_apis.is_accumulating(trainer),
            }
        checkpoint[RESUME_KEY] = saved

    # Resuming, in the order of the hooks

    def on_load_checkpoint(self, trainer: L.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = {"epoch": checkpoint["epoch"], **checkpoint.get(RESUME_KEY, {})}
        if not trainer.enable_validation:
            self._loaded["validation is due"] = False
        if self._loaded.get("validation is due"):
            private_apis.mark_batch_completed(checkpoint)
        for stopper in trainer.early_stopping_callbacks:
            _grant_more_patience(stopper, checkpoint["callbacks"].get(stopper.state_key, {}))
        batches = self._loaded.get("batches per step", trainer.accumulate_grad_batches)
        if batches != trainer.accumulate_grad_batches and not _schedules_accumulation(trainer):
            warnings.warn(
                f"The checkpoint's run had accumulate_grad_batches={batches}, and this one has "
                f"{trainer.accumulate_grad_batches}. To resume exactly, give the same.",
                stacklevel=2,
            )
        if self._loaded.get("is accumulating"):
            warnings.warn(
                "The checkpoint was saved between two optimiser steps, so the gradients that had "
                "been accumulated are lost. To resume exactly, save with `lg.SaveLast`, or make "
                "val_check_interval a multiple of accumulate_grad_batches.",
                stacklevel=2,
            )

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if self._loaded is None:
            return
        accept_separate_states(module, trainer.optimizers)  # which are restored after this hook
        for stopper in trainer.early_stopping_callbacks:
            if stopper.stopping_reason != EarlyStoppingReason.NOT_STOPPED:
                trainer.should_stop = True

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            return
        private_apis.load_waiting_loader_states(trainer)
        private_apis.mark_step_as_saved(trainer)
        states = loaded.get("random states", [])
        if len(states) == trainer.world_size:
            self._random_state = states[trainer.global_rank]
        if "metrics" not in loaded:
            return
        self._in_resumed_epoch = True
        for name, value in loaded["metrics"].items():
            trainer.callback_metrics[name] = value.to(module.device)
        if loaded["validation is due"]:
            private_apis.restart_validation(trainer)
        if loaded["plateau update is due"]:
            _update_plateau_schedulers(trainer, loaded["epoch"])

    def on_train_epoch_start(self, trainer: L.Trainer, _: Any) -> None:
        self._restore_random_state(trainer)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self._restore_random_state(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, _: Any) -> None:
        self._restore_random_state(trainer)
        if self._in_resumed_epoch:
            self._in_resumed_epoch = False
            private_apis.allow_plateau_update(trainer)

    def _restore_random_state(self, trainer: L.Trainer) -> None:
        """At the first hook that the uninterrupted run also called after the save."""
        if self._random_state is not None:
            set_random_state(self._random_state, trainer.strategy.root_device)
            self._random_state = None


def _schedules_accumulation(trainer: L.Trainer) -> bool:
    callbacks = private_apis.live_callbacks(trainer)
    return any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks)


def _grant_more_patience(stopper: EarlyStopping, saved: dict[str, Any]) -> None:
    """Let a fit go on that ran out of patience, if it now has more. Lightning restores the old."""
    ran_out = saved.get("stopping_reason") == EarlyStoppingReason.PATIENCE_EXHAUSTED.value
    if ran_out and stopper.patience > saved["patience"]:
        saved["patience"] = stopper.patience
        saved["stopping_reason"] = EarlyStoppingReason.NOT_STOPPED.value


def _logged_numbers(trainer: L.Trainer) -> dict[str, Tensor]:
    metrics = trainer.callback_metrics.items()
    return {name: value.detach().cpu() for name, value in metrics if isinstance(value, Tensor)}


def _update_plateau_schedulers(trainer: L.Trainer, epoch: int) -> None:
    """Lightning does this after the hooks in which an epoch's checkpoints are saved."""
    module = trainer.lightning_module
    if not module.automatic_optimization:
        return
    for config in trainer.lr_scheduler_configs:
        is_due = config.interval == "epoch" and (epoch + 1) % config.frequency == 0
        if config.reduce_on_plateau and is_due and config.monitor in trainer.callback_metrics:
            module.lr_scheduler_step(config.scheduler, trainer.callback_metrics[config.monitor])
