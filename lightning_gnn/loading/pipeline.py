"""From a position in the run to a batch: seeds, sample, fetch, hand over."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from lightning_gnn.distributed.routing import Router, TeamRouter
from lightning_gnn.distributed.team import Team
from lightning_gnn.distributed.world import World
from lightning_gnn.features.fetcher import Fetcher
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.backend import CpuKernels
from lightning_gnn.kernels.cpu.draws import derive_key, shuffled_range
from lightning_gnn.loading.batch import Batch
from lightning_gnn.loading.placement import Placed
from lightning_gnn.sampling.loop import BlockSampler, Subgraph
from lightning_gnn.sampling.ownership import owner_bounds
from lightning_gnn.sampling.sampler import Sampler
from lightning_gnn.tasks.seeds import Seeds
from lightning_gnn.tasks.task import SeedSet, Step


@dataclass(frozen=True)
class Plan:
    """Everything that decides a loader's batches, given the number of ranks."""

    graph: Graph
    seeds: SeedSet
    sampler: Sampler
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
    placed: Callable[[], Placed]  # places the graph at the first call
    floats: torch.dtype | None = None  # None: as stored
    steps_done: int | None = None  # in this epoch, by the Trainer's count
    running: bool = False  # whether a Trainer is
    team: Team | None = None  # in cooperative mode


class Pipeline:
    """Makes the batch of any step."""

    def __init__(self, plan: Plan, runtime: Runtime, epoch: int) -> None:
        self._plan = plan
        self._runtime = runtime
        self._epoch = epoch
        graph, pool, placed, router = plan.graph, runtime.pool, runtime.placed(), Router()
        kernels = placed.kernels or CpuKernels(pool)
        if runtime.team:
            counts = {name: node.count for name, node in graph.schema.nodes.items()}
            bounds = owner_bounds(graph, runtime.world.size)
            router = TeamRouter(runtime.team, counts, bounds, kernels, pool)
        if placed.store and placed.kernels:
            placed.store.adopt(plan.seeds.messages.arrays)
        self._transfer = placed.transfer
        self._sampler = BlockSampler(
            graph,
            plan.seeds.messages,
            plan.sampler.bind(graph),
            plan.sampler.num_hops,
            kernels,
            router,
            pool,
            runtime.floats,
            placed.store,
            placed.triton,
        )

    def job(self, step: int) -> Callable[[], Callable[[], Batch]]:
        """The training thread calls this, any thread the job, and the first again its result."""
        sample: Callable[[], tuple[Seeds, Subgraph, int]] = partial(self.sample, step)
        if team := self._runtime.team:
            # Sampling is then collective. It runs on the lane, in the order of these calls.
            sample = team.lane.submit(sample).result
        return lambda: self.fetch(step, *sample())

    def sample(self, step: int) -> tuple[Seeds, Subgraph, int]:
        place = self._step(step)
        seeds = self._plan.seeds.take(place)
        with self._transfer.stream(step):
            subgraph = self._sampler.sample(seeds.outputs, place.position, seeds.hidden)
        return seeds, subgraph, len(place.positions)

    def fetch(
        self, step: int, seeds: Seeds, subgraph: Subgraph, global_size: int
    ) -> Callable[[], Batch]:
        runtime, allocate = self._runtime, self._runtime.pool.tensor
        with self._transfer.stream(step):
            runtime.node_fetcher.fetch(
                {t: n.features for t, n in subgraph.inputs.items()}, allocate
            )
            for block in subgraph.blocks:
                runtime.edge_fetcher.fetch(
                    {r: e.features for r, e in block.edges.items()}, allocate
                )
            batch = Batch(self._plan.graph, seeds, subgraph, global_size, runtime.world.size)
            return self._transfer.send(batch)

    def _step(self, step: int) -> Step:
        plan, runtime = self._plan, self._runtime
        first = step * plan.batch_size * runtime.world.size
        last = min(first + plan.batch_size * runtime.world.size, len(plan.seeds))
        positions = np.arange(first, last)
        if plan.shuffle:
            key = derive_key(plan.seed, "shuffle", self._epoch)
            positions = shuffled_range(first, last, len(plan.seeds), key)
        # Evaluation leaves out epoch and step, so a score depends on no batch size.
        when = ("train", self._epoch, step) if plan.training else ("evaluate",)
        mine = slice(*runtime.world.share(0, last - first))
        return Step(positions, mine, (plan.seed, *when), bool(runtime.team), runtime.floats)
