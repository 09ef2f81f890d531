"""Stopping on SIGTERM at a moment that all ranks agree on, and saving there."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.multiprocessing.spawn import ProcessExitedException

from lightning_gnn import private_apis
from lightning_gnn.errors import check_int
from lightning_gnn.lightning_glue.trainer_view import TrainerView
from lightning_gnn.loading.batch import Batch

log = logging.getLogger(__name__)
TERMINATED = 128 + signal.SIGTERM.value  # the exit code, as a shell reports it


class SigtermWatch:
    """Notes SIGTERM during one run of a Trainer. Make it in `setup`, before Lightning's handler.

    That handler starts a collective wherever the signal finds a rank, and only a fit heeds it.
    """

    def __init__(self) -> None:
        self._received = False
        self._users_handler = signal.getsignal(signal.SIGTERM)

    def listen(self) -> None:
        """Replace Lightning's handler. At the end of the run, Lightning puts the user's back."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note)

    def any_rank_received(self, trainer: L.Trainer) -> bool:
        """Collective."""
        world = TrainerView(trainer).world
        received = self._received or trainer.received_sigterm
        if world.size == 1:
            return received
        return bool(world.sum(torch.tensor(int(received), device=trainer.strategy.root_device)))

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = True
        if callable(self._users_handler):
            self._users_handler(number, frame)


def exit_terminated(trainer: L.Trainer, checkpoint: str | None = None) -> NoReturn:
    """Collective. End this rank's process with the exit code of SIGTERM."""
    if trainer.is_global_zero:
        advice = f" To resume, add ckpt_path={checkpoint}" if checkpoint else ""
        log.warning("\nStopped by SIGTERM.%s", advice)  # a progress bar may have the line
    private_apis.stop_watching_ranks(trainer)
    trainer.strategy.barrier()  # no rank exits while it is watched
    raise SIGTERMException(TERMINATED)


@contextmanager
def forwarding_sigterm(trainer: L.Trainer) -> Iterator[None]:
    """Where this process only waits for spawned ranks, pass SIGTERM on and exit as they do."""
    launcher, parent = trainer.strategy.launcher, os.getpid()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (launcher and private_apis.spawns_ranks(trainer) and is_main_thread):
        yield
        return

    def forward(number: int, _: FrameType | None) -> None:
        if os.getpid() == parent:  # a forked rank inherits this handler
            launcher.kill(number)

    previous = signal.signal(signal.SIGTERM, forward)
    try:
        yield
    except ProcessExitedException as error:
        if error.exit_code in (TERMINATED, -signal.SIGTERM):
            raise SIGTERMException(TERMINATED) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


class StopOnSigterm(L.Callback):
    """Exits at the next step boundary after any rank has received SIGTERM."""

    def setup(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._watch = SigtermWatch()

    def on_train_start(self, *_: Any, **__: Any) -> None:
        self._watch.listen()

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        # After the last batch comes a validation or the epoch's end, which resumes better.
        if not private_apis.is_accumulating(trainer) and not trainer.is_last_batch:
            self._exit_if_asked(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, _: Any) -> None:
        self._exit_if_asked(trainer)

    def on_validation_batch_start(
        self, trainer: L.Trainer, pl_module: Any, batch: Any, batch_idx: int, *_: Any, **__: Any
    ) -> None:
        if trainer.sanity_checking or private_apis.is_accumulating(trainer):
            return
        # Of other loaders' batches, the ranks may get unequal numbers.
        if isinstance(batch, Batch) or trainer.world_size == 1:
            self._exit_if_asked(trainer)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            self._exit_if_asked(trainer)

    on_test_end = on_predict_end = on_validation_end

    def _exit_if_asked(self, trainer: L.Trainer) -> None:
        if self._watch.any_rank_received(trainer):
            exit_terminated(trainer, self._save_for_exit(trainer))

    def _save_for_exit(self, trainer: L.Trainer) -> str | None:
        """The path of the checkpoint, if it saves one."""
        return None


class SaveLast(StopOnSigterm, Checkpoint):
    """Keeps one checkpoint to resume from: after each epoch, and at the step at which a fit stops.

    On SIGTERM to any rank, all ranks save at the next optimiser step and exit with the code 143.
    List it after any `ModelCheckpoint`, whose state it then saves up to date. Lightning refuses it
    together with `enable_checkpointing=False`.

    Args:
        path: The file to write.
        every: Optimiser steps between further saves.

    Example:
        >>> trainer = L.Trainer(callbacks=[lg.SaveLast("run/last.ckpt", every=500)])
    """

    def __init__(self, path: str | os.PathLike[str], every: int | None = None) -> None:
        self._path = os.fspath(path)
        self._every = None if every is None else check_int("every", every, 1)

    def on_train_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        super().on_train_start()
        self._step = trainer.global_step  # of the last batch
        self._stop_is_put_off = False
        self._stopped = False

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        should_stop = trainer.should_stop or self._stop_is_put_off
        # A stop in mid-accumulation, as by `max_time`, would lose the gradients so far.
        self._stop_is_put_off = should_stop and private_apis.is_accumulating(trainer)
        trainer.should_stop = should_stop and not self._stop_is_put_off

        stepped = trainer.global_step != self._step
        self._step = trainer.global_step
        is_time = self._every and stepped and trainer.global_step % self._every == 0
        # Saved any later, a fit that stops in mid-epoch would resume at the next epoch.
        self._stopped = (
            private_apis.is_stopping(trainer) or trainer.global_step == trainer.max_steps
        )
        if self._stopped or (is_time and not trainer.is_last_batch):
            self._save(trainer)
        if not self._stopped:
            super().on_train_batch_end(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        if self._stopped or private_apis.is_stopping(trainer):
            self._stopped = True
            self._save(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, _: Any) -> None:
        if not self._stopped:
            self._save(trainer)
        if self._watch.any_rank_received(trainer):
            exit_terminated(trainer, self._path)

    def _save_for_exit(self, trainer: L.Trainer) -> str | None:
        if trainer.state.fn != TrainerFn.FITTING:
            return None
        self._save(trainer)
        return self._path

    def _save(self, trainer: L.Trainer) -> None:
        if not getattr(trainer, "fast_dev_run", False):
            trainer.save_checkpoint(self._path, weights_only=False)
