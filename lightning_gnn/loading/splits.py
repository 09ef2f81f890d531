"""A task's seeds on one graph."""

from typing import Any

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.tasks.seed_set import SeedSet
from lightning_gnn.tasks.task import Task


class SplitCache:
    """Makes each split's seeds at first use. A pickled copy makes them again, which is cheaper."""

    def __init__(self, task: Task, graph: Graph, temporal: bool) -> None:
        self._task = task
        self._graph = graph
        self._temporal = temporal
        self._bound: Task | None = None
        self.made: dict[str, SeedSet] = {}
        if not graph.needs_all_ranks:  # which can be read only once they have met
            self._bind()

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitCache, (self._task, self._graph, self._temporal)

    def __getitem__(self, split: str) -> SeedSet:
        if split not in self.made:
            seeds = self._bind().seeds(self._graph, split)
            if not isinstance(seeds, SeedSet):
                raise InputError(
                    f"{type(self._task).__name__}.seeds gave {seeds!r:.80} for {split!r}. Return "
                    "a SeedSet, such as `lg.NodeSeeds(graph, ids)`."
                )
            self.made[split] = seeds
        return self.made[split]

    def required(self, split: str) -> SeedSet:
        if not len(self[split]) and split != "val":  # training may go without validation
            raise InputError(
                f"The {split} split of {self._task.targets(self._graph)} is empty: 0 seeds. Set "
                f"`split` in the spec or on the task, or give `{split}=` to the task or to "
                "`from_tensors`."
            )
        return self[split]

    def _bind(self) -> Task:
        if self._bound is None:
            self._bound = self._task.bind(self._graph, self._temporal)
            if not isinstance(self._bound, Task):
                raise InputError(f"{type(self._task).__name__}.bind must return a task, like self.")
        return self._bound
