"""The DDP strategy for cooperative minibatching."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_gnn import private_apis
from lightning_gnn.distributed import weights
from lightning_gnn.distributed.group import CooperativeGroup, Traffic
from lightning_gnn.distributed.tables import ShardedTable, tables_of
from lightning_gnn.distributed.tracker import ExchangeTracker, TrackedBatch
from lightning_gnn.distributed.trail import Collective
from lightning_gnn.distributed.watchdog import deadline
from lightning_gnn.errors import InputError, check_choice

log = logging.getLogger(__name__)
START_METHODS = {
    "ddp_cooperative": "popen",
    "ddp_cooperative_spawn": "spawn",
    "ddp_cooperative_fork": "fork",
}
_ROW_DTYPES = {None: None, "bfloat16": torch.bfloat16}


class CooperativeDDPStrategy(DDPStrategy):
    """DDP in which the ranks share one batch: each node is sampled, read and computed by one.

    The model and the `GraphDataModule` need no change. Unused parameters are always allowed. The
    Trainer also knows it as "ddp_cooperative", "ddp_cooperative_spawn" and "ddp_cooperative_fork".

    Args:
        *args: As for Lightning's `DDPStrategy`.
        input_rows: How a rank gets the input rows of other ranks' nodes: it may "read" them itself,
            or "exchange" them with their owners. "auto" reads if the features are in the memory of
            the model's device, and the model is a ready module with no `SparseEmbedding`.
        row_dtype: With "bfloat16", rows and their gradients are rounded to that on their way. This
            halves the traffic, but the results then depend on the number of ranks.
        **kwargs: As for `DDPStrategy`, such as `timeout` and `start_method`. Those for DDP's
            gradient buckets and communication hooks are refused.

    Example:
        >>> from datetime import timedelta
        >>> strategy = lg.CooperativeDDPStrategy(timeout=timedelta(minutes=5))
        >>> trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False)
    """

    def __init__(
        self, *args: Any, input_rows: str = "auto", row_dtype: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        check_choice("input_rows", input_rows, ("auto", "read", "exchange"))
        check_choice("row_dtype", row_dtype, tuple(_ROW_DTYPES))
        self.input_rows = input_rows
        self.row_dtype = row_dtype
        given = private_apis.ddp_options_given(self)
        refused = [name for name in given if name != "find_unused_parameters"]
        if refused:
            raise InputError(
                "CooperativeDDPStrategy averages the gradients itself, after the backward pass, so "
                f"it cannot honour {refused}. Leave them out."
            )
        private_apis.allow_unused_parameters(self)  # for one rank, which runs plain DDP
        self.group: CooperativeGroup | None = None  # while a Trainer runs on several ranks
        self._accumulating = False
        self._failure: str | None = None  # from an exception to the teardown that follows it

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, start_method in START_METHODS.items():
            description = f"Cooperative minibatching, with `start_method` {start_method!r}"
            strategy_registry.register(
                name, cls, description=description, override=True, start_method=start_method
            )

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self.world_size > 1:
            timeout = private_apis.collective_timeout(self)
            self.group = CooperativeGroup(timeout, _ROW_DTYPES[self.row_dtype])

    def setup(self, trainer: L.Trainer) -> None:
        if self.group and private_apis.validates_by_time(trainer):
            raise InputError(
                "A val_check_interval in time would let each rank validate at another step, by "
                "its own clock. Give it as a number of batches."
            )
        callbacks = private_apis.live_callbacks(trainer)
        if self.group and not any(isinstance(callback, _TrafficLog) for callback in callbacks):
            callbacks.insert(0, _TrafficLog())
        super().setup(trainer)

    def configure_ddp(self) -> None:
        if not self.group:
            super().configure_ddp()
            return
        assert self.model is not None
        tensors = [*self.model.parameters(), *self.model.buffers()]
        shapes = [(tuple(tensor.shape), tensor.requires_grad) for tensor in tensors]
        self.group.world.check_agreement({"the shapes of the model's weights": shapes})
        weights.broadcast(tensors)

    def process_dataloader(self, dataloader: object) -> object:
        runtime = getattr(dataloader, "runtime", None)
        if self.group and callable(runtime) and runtime().group is None:
            raise InputError(
                "Cooperative mode needs the GraphDataModule itself, not its loaders: "
                "call `trainer.fit(model, datamodule)`."
            )
        return dataloader

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, args, kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        self._accumulating = True
        try:
            with super().block_backward_sync():
                yield
        finally:
            self._accumulating = False

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.group:
            # Every exchange must run backward on every rank, whatever this rank's loss depends on.
            token = self.group.token
            self.group.token = None
            if token is None:
                token = closure_loss.new_empty(0, requires_grad=True)
            closure_loss = closure_loss + token.sum().to(closure_loss.dtype)
            if not self._accumulating:
                # At the end of the pass, as DDP does it, so that `on_after_backward` sees the mean.
                private_apis.call_after_backward(closure_loss, self._synchronise)
        return super().backward(closure_loss, *args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Collective. Only rank 0's state is whole, and only it is saved."""
        state = super().lightning_module_state_dict()
        if not self.group:
            return state
        for prefix, table in self._sharded_tables().items():
            whole = table.collect(self.root_device)
            if whole:
                state |= {prefix + name: rows for name, rows in whole.items()}
                del state[f"{prefix}owned"]
        return state

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        group, self.group = self.group, None
        if group:
            with deadline(_as_text(exception), self.global_rank):
                earlier_failure = group.abort(exception)
            if earlier_failure and earlier_failure not in str(exception):
                _append(exception, earlier_failure)
        if self.world_size > 1:
            self._failure = _as_text(exception)

    def teardown(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            # Lightning copies the model to the host, behind a collective that may never end.
            with deadline(failure, self.global_rank):
                super().teardown()
            return
        group, self.group = self.group, None
        if group:
            group.close()
            # So that the model that a script goes on with, or a spawning parent gets, is whole.
            for table in self._sharded_tables().values():
                whole = table.collect(self.root_device)
                if whole:
                    table.rows = whole
                    table.owned = None
        super().teardown()

    def _sharded_tables(self) -> dict[str, ShardedTable]:
        return tables_of(self.model) if self.model else {}

    def _synchronise(self) -> None:
        assert self.group and self.model is not None
        weights.average_gradients(self.group, self.model)
        weights.broadcast(self.model.buffers())

    def _evaluate(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        group = self.group
        if not group:
            return step(*args, **kwargs)
        training_traffic = group.traffic  # only this is logged
        group.traffic = Traffic()
        try:
            return self._step(step, args, kwargs)
        finally:
            group.traffic = training_traffic

    def _step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        group = self.group
        if not group:
            return step(*args, **kwargs)
        batches: list[TrackedBatch] = []
        apply_to_collection(args, TrackedBatch, batches.append)
        trackers: list[ExchangeTracker] = [batch._tracker for batch in batches if batch._tracker]
        group.token = None
        if trackers:
            assert self.model is not None
            group.settled.begin_step(weights.trainable(self.model))
        for tracker in trackers:
            tracker.begin()
            group.traffic.rows_fetched += tracker.rows_fetched
            group.traffic.bytes_sent += sum(plan.id_bytes for plan in tracker.plans)
        try:
            output = step(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            # Without an exchange, the first sign is often a mismatch of shapes.
            problem = next(filter(None, (tracker.skipped() for tracker in trackers)), None)
            if problem and not isinstance(error, InputError) and "gloo" not in str(error):
                _append(error, f"If this is about shapes or indices: {problem}")
            raise
        for tracker in trackers:
            tracker.check()
            group.trail.add(Collective.END_OF_STEP)
        return output


class _TrafficLog(L.Callback):
    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        group: CooperativeGroup | None = getattr(trainer.strategy, "group", None)
        if not group:
            return
        mine = group.traffic
        group.traffic = Traffic()
        rows, sent = zip(*group.compare([mine.rows_fetched, mine.bytes_sent]))
        imbalance = max(rows) * len(rows) / sum(rows) if sum(rows) else 1.0
        totals = {"rows_fetched": sum(rows), "bytes_exchanged": sum(sent), "imbalance": imbalance}
        for name, value in totals.items():
            # Equal on all ranks already. "max" keeps it exact, and Lightning from warning.
            module.log(f"cooperation/{name}", float(value), sync_dist=True, reduce_fx="max")


def _as_text(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _append(error: BaseException, note: str) -> None:
    """Put a note into the message itself, which is all that a spawning parent shows."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n\n{note}",)
    else:
        log.error(note)


CooperativeDDPStrategy.register_strategies(StrategyRegistry)
