"""A task's seeds on one graph."""

from typing import Any

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.tasks.task import SeedSet, Task


class SplitCache:
    """Makes each split's seeds at first use. A pickled copy makes them again, which is cheaper."""

    def __init__(self, task: Task, graph: Graph, temporal: bool) -> None:
        self._task, self._graph, self._temporal = task, graph, temporal
        # A spread dataset can be read only once its machines are connected.
        self._make = None if graph.part else task.bind(graph, temporal)
        self.made: dict[str, SeedSet] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitCache, (self._task, self._graph, self._temporal)

    def __getitem__(self, split: str) -> SeedSet:
        if split not in self.made:
            self._make = self._make or self._task.bind(self._graph, self._temporal)
            self.made[split] = self._make(split)
        return self.made[split]

    def required(self, split: str) -> SeedSet:
        if not len(self[split]) and split != "val":  # training may go without validation
            raise InputError(
                f"The {split} split of {self._task.targets(self._graph)} is empty: 0 seeds. Set "
                f"`split` in the spec or on the task, or give `{split}=` to the task or to "
                "`from_tensors`."
            )
        return self[split]
