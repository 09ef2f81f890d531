"""From a position in the run to a batch: seeds, sample, transform, fetch, hand over."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_gnn.distributed.group import CooperativeGroup
from lightning_gnn.distributed.routing import CooperativeRouter, Router
from lightning_gnn.distributed.world import World
from lightning_gnn.features.column import Move, in_place
from lightning_gnn.features.fetcher import Fetcher
from lightning_gnn.features.store import Storage
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.ownership import owner_bounds
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.backend import CpuKernels
from lightning_gnn.kernels.cpu.rng import derive_key, shuffled_range
from lightning_gnn.loading.batch import Batch
from lightning_gnn.loading.stages import Transforms, apply, fetch_with_placeholders
from lightning_gnn.loading.workers import Workers, seed_globals
from lightning_gnn.placement.host import feature_arrays
from lightning_gnn.placement.placed import PlacedGraph
from lightning_gnn.sampling.assembly import Assembler
from lightning_gnn.sampling.loop import BlockSampler
from lightning_gnn.sampling.request import Position
from lightning_gnn.sampling.sampler import Sampler
from lightning_gnn.sampling.timeline import StaticIndex, TemporalIndex
from lightning_gnn.tasks.task import SeedSet, Step
from lightning_gnn.timing import stage


@dataclass(frozen=True)
class LoaderPlan:
    """Everything that decides a loader's batches, given the number of ranks."""

    graph: Graph
    seeds: SeedSet
    sampler: Sampler
    stages: Transforms
    batch_size: int  # per rank
    seed: int
    training: bool
    shuffle: bool = False
    drop_last: bool = False

    def num_steps(self, world: World) -> int:
        steps, rest = divmod(len(self.seeds), self.batch_size * world.size)
        return steps + bool(rest and not self.drop_last)


@dataclass(frozen=True)
class Runtime:
    """Where and how a loader runs. None of it changes a draw."""

    world: World
    node_fetcher: Fetcher[str]
    edge_fetcher: Fetcher[Relation]
    pool: BufferPool
    prefetch: int
    threads: int
    workers: int
    placed: Callable[[], PlacedGraph]  # places the graph at the first call
    float_dtype: torch.dtype | None = None  # None: as stored
    steps_done: int | None = None  # in this epoch, by the Trainer's count
    running: bool = False  # whether a Trainer is
    on_set_epoch: Callable[[], None] = lambda: None
    group: CooperativeGroup | None = None  # in cooperative mode
    lazy: frozenset[str] = frozenset()  # features that the model reads straight from a tensor


class Pipeline:
    """Makes the batch of any step."""

    def __init__(self, plan: LoaderPlan, runtime: Runtime, epoch: int) -> None:
        self._plan, self._runtime, self._epoch = plan, runtime, epoch
        self._placed = placed = runtime.placed()
        self._before = plan.stages.before_with(plan.sampler)
        # The user's code gets batches that lie wholly on the host, in a worker or not.
        self._on_host = bool(self._before or runtime.workers)
        self._features = {id(array) for array in feature_arrays(plan.graph)}
        # A worker must not inherit the lock of a pool that other threads use.
        pool = BufferPool() if runtime.workers else runtime.pool
        graph, messages, router = plan.graph.flow, plan.seeds.messages, Router()
        kernels = placed.kernels or CpuKernels(pool)
        if runtime.group:
            counts = {name: node.count for name, node in graph.schema.nodes.items()}
            bounds = owner_bounds(plan.graph, runtime.world.size)
            router = CooperativeRouter(runtime.group, counts, bounds, kernels, pool)
        if placed.store and placed.kernels:
            placed.store.adopt(messages.arrays)
        locate = in_place if self._on_host else placed.locate
        beside_ids = placed.locate if placed.kernels else in_place
        assembler = Assembler(
            graph, messages, runtime.float_dtype, locate, beside_ids, placed.triton
        )
        draw, hops = plan.sampler.bind(plan.graph), plan.sampler.num_hops
        self._sampler = BlockSampler(graph, messages, draw, hops, kernels, router, pool, assembler)
        self._workers = self._fork() if runtime.workers else None

    def job(self, step: int) -> Callable[[], Callable[[], Batch]]:
        """The training thread calls this, any thread the job, and the first again its result."""
        if workers := self._workers:

            def from_worker() -> Callable[[], Batch]:
                with stage("sample"):
                    batch = workers.run(step)
                return self.fetch(step, batch)

            return from_worker
        sample: Callable[[], Batch] = partial(self.sample, step)
        if group := self._runtime.group:
            # Sampling is then collective. It runs on the lane, in the order of these calls.
            sample = group.executor.submit(sample).result
        return lambda: self.fetch(step, apply(self._before, sample()))

    def sample(self, step: int) -> Batch:
        with (
            stage("sample"),
            nullcontext() if self._on_host else self._placed.transfer.stream(step),
        ):
            return self._sample(step, self._step(step))

    def fetch(self, step: int, batch: Batch) -> Callable[[], Batch]:
        runtime, placed, after = self._runtime, self._placed, self._plan.stages.after
        with stage("fetch"), placed.transfer.stream(step):
            if self._on_host:
                batch = batch.moved(Move(batch.device, lambda t: t, locate=self._locate))
            inputs = {name: nodes.features for name, nodes in batch.sources.items()}
            columns = runtime.node_fetcher.columns(inputs, runtime.lazy)
            for block in batch.blocks:
                edges = {relation: each.features for relation, each in block.edges.items()}
                columns += runtime.edge_fetcher.columns(edges)
            allocate = None if placed.store else runtime.pool.tensor
            fetch_with_placeholders(batch, columns, runtime.float_dtype, placed.locate, allocate)
            if not placed.store:
                batch = apply(after, batch, fetched=True)
                return lambda: batch
            receive = placed.transfer.send(batch)
        # On the training thread's stream, so that the tensors that the user makes need no guard.
        device = placed.store.device
        return (
            (lambda: apply(after, receive().to(device), fetched=True))
            if after or self._before
            else receive
        )

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _sample(self, number: int, step: Step) -> Batch:
        plan, seeds = self._plan, self._plan.seeds.take(step)
        timeline = TemporalIndex(seeds.times) if plan.sampler.temporal else StaticIndex()
        subgraph = self._sampler.sample(seeds.outputs, step.position, seeds.hidden, timeline)
        key = int(step.key("batch", number, step.mine.start)) >> 1
        return Batch(
            plan.graph, seeds, subgraph, len(step.positions), self._runtime.world.size, key
        )

    def _step(self, step: int) -> Step:
        plan, runtime = self._plan, self._runtime
        first = step * plan.batch_size * runtime.world.size
        last = min(first + plan.batch_size * runtime.world.size, len(plan.seeds))
        positions = np.arange(first, last)
        if plan.shuffle:
            key = derive_key(plan.seed, "shuffle", self._epoch)
            positions = shuffled_range(first, last, len(plan.seeds), key)
        when = (self._epoch, step, plan.num_steps(runtime.world)) if plan.training else ()
        mine = slice(*runtime.world.share(0, last - first))
        return Step(
            positions, mine, Position(plan.seed, *when), bool(runtime.group), runtime.float_dtype
        )

    def _locate(self, storage: Storage) -> Storage:
        return self._placed.locate(storage) if id(storage) in self._features else storage

    def _fork(self) -> Workers:
        graph, first = self._plan.graph, self._step(0)
        # Loads the kernels here, once, and not in each worker of each pass.
        self._sample(0, replace(first, positions=first.positions[:1], mine=slice(0, 1)))
        shared: list[Any] = [graph, graph.flow.schema, self._placed.triton, *feature_arrays(graph)]
        shared += self._plan.seeds.messages.out_degree.values()
        for store in graph.flow.edge_stores.values():
            shared += [store.ids, store.label, store.time, store.weight]

        def work(step: int) -> Batch:  # the parent does not keep it, which would be a cycle
            seed_globals(int(self._step(step).key("worker", step, self._runtime.world.rank)))
            return apply(self._before, self.sample(step))

        return Workers(self._runtime.workers, work, (each for each in shared if each is not None))
