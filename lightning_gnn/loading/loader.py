"""The iterables that Lightning drives.

They are not DataLoaders, which Lightning would rebuild in order to shard them a second time.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning_gnn.errors import InputError
from lightning_gnn.loading.batch import Batch
from lightning_gnn.loading.cursor import Cursor
from lightning_gnn.loading.pipeline import Pipeline
from lightning_gnn.loading.settings import LoaderPlan, Runtime
from lightning_gnn.tasks.seed_set import SeedSet
from lightning_gnn.timing import stage


class OpenIterators:
    """The iterators that are open, for their owner to close. A pickled copy is empty."""

    def __init__(self) -> None:
        self.open: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenIterators, ()

    def close(self) -> None:
        for iterator in list(self.open):
            iterator.close()


class Loader:
    """Batches for evaluation: the same in every pass.

    `runtime` is asked anew for each pass, since a loader may be made before its process group.
    """

    def __init__(
        self, plan: LoaderPlan, runtime: Callable[[], Runtime], iterators: OpenIterators
    ) -> None:
        self.plan = plan
        self.runtime = runtime
        self._iterators = iterators

    def __len__(self) -> int:
        """The same on every rank."""
        return self.plan.num_steps(self.runtime().world)

    def __iter__(self) -> Iterator[Batch]:
        iterator = LoaderIterator(self)
        self._iterators.open.add(iterator)
        return iterator

    def over(self, seeds: SeedSet) -> Loader:
        """An evaluation loader with the same settings, for other seeds."""
        return Loader(replace(self.plan, seeds=seeds), self.runtime, self._iterators)

    def begin(self, runtime: Runtime) -> Cursor:
        """The position of a pass that starts now, which the pass then advances."""
        return Cursor()


class TrainLoader(Loader):
    """Batches for training. Each pass is a new epoch."""

    batch_sampler = None  # Lightning reads it wherever it finds `sampler`

    def __init__(
        self,
        plan: LoaderPlan,
        runtime: Callable[[], Runtime],
        iterators: OpenIterators,
        cursor: Cursor,
    ) -> None:
        super().__init__(plan, runtime, iterators)
        self._cursor = cursor
        self._digest = plan.seeds.digest()

    @property
    def sampler(self) -> TrainLoader:
        """The only attribute whose `set_epoch` Lightning calls."""
        return self

    def __len__(self) -> int:
        steps = super().__len__()
        if steps:
            return steps
        raise InputError(
            f"drop_last=True would drop all {len(self.plan.seeds):,} training seeds, which are "
            f"fewer than batch_size={self.plan.batch_size} for each rank. Lower it, or keep them."
        )

    def begin(self, runtime: Runtime) -> Cursor:
        order = {
            "global batch size": self.plan.batch_size * runtime.world.size,
            "seed": self.plan.seed,
            "shuffle": self.plan.shuffle,
            "drop_last": self.plan.drop_last,
            "training seeds": self._digest,
        }
        return self._cursor.begin(order, len(self), runtime.steps_done if runtime.running else None)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A Trainer does this by itself."""
        self._cursor.set_epoch(epoch)
        self.runtime().on_set_epoch()

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict(self.runtime().steps_done)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursor.load_state_dict(state)


class LoaderIterator(Iterator[Batch]):
    """One pass over a loader.

    It does nothing until the first `next`: Lightning makes iterators that it never uses, and makes
    the first real one before it sets the epoch.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._batches: Iterator[Batch] | None = None
        self._close_pipeline: Callable[[], object] | None = None
        self._closed = False
        self._step = 0
        self._num_steps = 0

    def __next__(self) -> Batch:
        if self._closed:
            raise StopIteration
        start = time.perf_counter()
        try:
            if self._batches is None:
                self._batches = self._start()
            with stage("wait"):
                batch = next(self._batches)
        except BaseException:
            self.close()
            raise
        batch.seconds_waited = time.perf_counter() - start
        self._step += 1
        self._cursor.step = self._step
        if self._step == self._num_steps:
            self.close()  # Lightning stops by count, and never asks again
        return batch

    def close(self) -> None:
        """End the pass and its threads. Safe to repeat."""
        self._closed = True
        if self._close_pipeline:
            self._close_pipeline()
        self._batches = None

    def _start(self) -> Iterator[Batch]:
        plan, runtime = self._loader.plan, self._loader.runtime()
        self._cursor = self._loader.begin(runtime)
        self._step = self._cursor.step
        self._num_steps = plan.num_steps(runtime.world)
        pipeline = Pipeline(plan, runtime, self._cursor.epoch)
        # No thread refers to this iterator, so dropping it ends them too.
        self._close_pipeline = weakref.finalize(self, pipeline.close)
        return pipeline.batches(range(self._step, self._num_steps))
