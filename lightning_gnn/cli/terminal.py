"""What a command prints: what its user needs, and each thing once."""

import logging
import sys
import time
import warnings
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

log = logging.getLogger(__name__)

# Parts of Lightning's notices that say nothing about the run.
_NOISE = (
    "Tip: ",
    "PU available: ",
    "`weights_only` was not set",
    "Loaded model weights from",
    "Restoring states from",
    "LOCAL_RANK: ",
    "Initializing distributed",
    "distributed_backend=",
)
# Notices between torch and Lightning, and advice that does not apply here.
_IDLE_WARNINGS = (
    "LeafSpec",
    "smaller than the logging interval",
    "callbacks used to create the checkpoint",  # which the command, not its user, chooses
    "exists and is not empty",  # a resumed run's own folder
    "on a single device/node",  # or it would count some samples twice, which our loaders never do
)


def set_up() -> None:
    ours = logging.getLogger("lightning_gnn")
    if not ours.handlers:
        ours.addHandler(logging.StreamHandler())
    ours.setLevel(logging.INFO)
    ours.propagate = False
    for name in ("lightning", "lightning.fabric", "lightning.pytorch"):
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(_is_useful)
    for message in _IDLE_WARNINGS:
        warnings.filterwarnings("ignore", f".*{message}")
    warnings.formatwarning = _format_warning


def _is_useful(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not any(part in str(record.msg) for part in _NOISE)


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"lightning-gnn: warning: {message}\n"


def has_bar(callbacks: list[L.Callback]) -> bool:
    return any(isinstance(callback, ProgressBar) for callback in callbacks)


def progress_callbacks(arguments: dict[str, Any], given: list[L.Callback]) -> list[L.Callback]:
    """A bar on a terminal, and lines in a file, unless the Trainer's `arguments` choose."""
    wants_bar = arguments.get("enable_progress_bar")
    if has_bar(given) or wants_bar is False or arguments.get("barebones"):
        return [RunLog(each_epoch=False)]
    if wants_bar or sys.stdout.isatty():
        # Lightning's default bar erases what others print.
        return [TQDMProgressBar(), RunLog(each_epoch=False)]
    return [RunLog(each_epoch=True)]


class RunLog(L.Callback):
    """Names the model and the hardware. With `each_epoch`, a line stands in for a progress bar."""

    def __init__(self, each_epoch: bool) -> None:
        self._each_epoch = each_epoch

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self._start = time.perf_counter()
        if trainer.is_global_zero:
            size = sum(weight.numel() for weight in module.parameters())
            devices = f"{trainer.world_size} x {trainer.strategy.root_device.type}"
            log.info(
                "Training %s, of %s weights, on %s", type(module).__name__, f"{size:,}", devices
            )

    def on_train_epoch_end(self, trainer: L.Trainer, _: Any) -> None:
        if not self._each_epoch:
            return
        metrics = trainer.progress_bar_metrics  # on all ranks, since it may be collective
        seconds, self._start = time.perf_counter() - self._start, time.perf_counter()
        if trainer.is_global_zero:
            shown = "".join(f", {name} {value:.4f}" for name, value in sorted(metrics.items()))
            log.info("Epoch %d: %.1f s%s", trainer.current_epoch, seconds, shown)

    def on_fit_end(self, trainer: L.Trainer, _: Any) -> None:
        stopper = trainer.early_stopping_callback
        if stopper and trainer.should_stop and trainer.is_global_zero:
            reason = stopper.stopping_reason_message or ""
            if reason:
                log.info("Stopped early: %s", reason.removesuffix(" Signaling Trainer to stop."))
