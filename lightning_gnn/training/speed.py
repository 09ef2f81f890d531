"""The callback that shows whether the loader keeps up."""

import time
from typing import Any

import lightning as L

from lightning_gnn.errors import check_int
from lightning_gnn.loading.batch import Batch


class SpeedMonitor(L.Callback):
    """Logs `speed/seeds_per_second` of all ranks, `speed/data_wait`, the share of its time in which
    rank 0 had no batch, and `speed/gpu_cache_hit_rate` and `speed/cpu_cache_hit_rate` if any.

    The first two cover the training since the last entry, and the hit rates the run so far.

    Args:
        every: Batches between entries, besides one for each epoch. Defaults to the Trainer's
            `log_every_n_steps`.

    Attributes:
        latest: The values that it logged last, by name.

    Example:
        >>> trainer = L.Trainer(callbacks=[lg.SpeedMonitor(every=20)])
    """

    def __init__(self, every: int | None = None) -> None:
        self.every = None if every is None else check_int("every", every, 1)
        self.latest: dict[str, float] = {}
        self._restart()

    def on_train_epoch_start(self, trainer: L.Trainer, _: Any) -> None:
        self._restart()

    def on_validation_start(self, trainer: L.Trainer, _: Any) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: L.Trainer, _: Any) -> None:
        self._start += time.perf_counter() - self._paused

    def on_train_batch_end(
        self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if isinstance(batch, Batch):
            self._seeds += batch.global_batch_size
            self._waited += batch.seconds_waited
            self._batches += 1
        if self._batches == (self.every or getattr(trainer, "log_every_n_steps", 50)):
            self._log(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, _: Any) -> None:
        self._log(trainer)

    def _restart(self) -> None:
        self._start = time.perf_counter()
        self._seeds = 0
        self._waited = 0.0
        self._batches = 0

    def _log(self, trainer: L.Trainer) -> None:
        if not self._batches:
            return
        seconds = time.perf_counter() - self._start
        data = getattr(trainer, "datamodule", None)
        values = {
            "seeds_per_second": self._seeds / seconds,
            "data_wait": min(self._waited / seconds, 1.0),  # Lightning may load before an epoch
            "gpu_cache_hit_rate": getattr(data, "cache_hit_rate", None),
            "cpu_cache_hit_rate": getattr(data, "cpu_cache_hit_rate", None),
        }
        self.latest = {f"speed/{k}": value for k, value in values.items() if value is not None}
        for logger in trainer.loggers:
            logger.log_metrics(self.latest, max(trainer.global_step - 1, 0))  # as Lightning counts
        self._restart()
