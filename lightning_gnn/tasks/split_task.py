"""What the built-in tasks share: the options for their splits, and work that is done once."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Schema, TypeSchema
from lightning_gnn.tasks.seed_set import SeedSet
from lightning_gnn.tasks.seeds import Target
from lightning_gnn.tasks.splitting import Splitting
from lightning_gnn.tasks.task import Task

SeedMaker = Callable[[str], SeedSet]  # from a split's name


class SplitTask(Task):
    """A task that takes `train`, `val`, `test`, `predict`, `split` and `fold`."""

    config_keys: ClassVar[tuple[str, ...]] = ("split", "fold")
    _splitting: Splitting
    _splits_by_default = True  # whether it holds out seeds where the dataset has no split
    _bound: tuple[Graph, SeedMaker] | None = None  # only in the copy that `bind` returns

    def bind(self, graph: Graph, temporal: bool = False) -> Task:
        super().bind(graph, temporal)
        bound = copy.copy(self)
        bound._bound = (graph, self._seed_maker(graph, temporal))
        return bound

    def seeds(self, graph: Graph, split: str) -> SeedSet:
        if self._bound is not None and self._bound[0] is graph:
            return self._bound[1](split)
        return self._seed_maker(graph, temporal=False)(split)

    def may_validate(self, graph: Graph) -> bool:
        splitting = self._splitting
        if splitting.fold:
            return True
        if splitting.rule:
            return bool(splitting.rule.val)
        if "val" in splitting.given:
            return len(splitting.given["val"]) > 0
        tables = [self._table(graph.schema, target) for target in self.targets(graph)]
        return any(table.splits.get("val", self._splits_by_default) for table in tables)

    def _table(self, schema: Schema, target: Target) -> TypeSchema:
        """The dataset's description of a target."""
        return schema.nodes[target] if isinstance(target, str) else schema.edges[target]

    @abstractmethod
    def _seed_maker(self, graph: Graph, temporal: bool) -> SeedMaker:
        """Check the settings, and prepare what the splits share."""
