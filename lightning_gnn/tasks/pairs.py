"""Seeds that are pairs of nodes, given by the user to be scored."""

from collections.abc import Callable

import numpy as np
import torch

from lightning_gnn.features.frame import Frame
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.tasks.seeds import Pairs, Seeds, distinct_outputs
from lightning_gnn.tasks.task import SeedSet, Step, Task, digest_of


class PairTask(Task):
    """A seed's id is its pair's position. All of the graph's edges carry messages."""

    def __init__(self, relation: Relation, src: np.ndarray, dst: np.ndarray) -> None:
        self.relation, self.src, self.dst = relation, src, dst

    def targets(self, graph: Graph) -> list[Relation]:
        return [self.relation]

    def bind(self, graph: Graph, temporal: bool = False) -> Callable[[str], SeedSet]:
        return lambda _: _PairSeeds(graph, self)


class _PairSeeds(SeedSet):
    def __init__(self, graph: Graph, task: PairTask) -> None:
        self._graph, self._task, self.messages = graph, task, MessageGraph(graph)

    def __len__(self) -> int:
        return len(self._task.src)

    def take(self, step: Step) -> Seeds:
        relation, mine = self._task.relation, step.positions[step.mine]
        ends = [(relation[0], self._task.src[mine]), (relation[2], self._task.dst[mine])]
        outputs, rows = distinct_outputs(self._graph, ends)
        pairs = Pairs(torch.stack(rows), None, torch.from_numpy(np.arange(len(mine))))
        ids, features = {relation: torch.from_numpy(mine)}, {relation: Frame({}, len(mine))}
        return Seeds(ids, {}, outputs, features, {relation: pairs})

    def digest(self) -> str:
        return digest_of({"src": self._task.src, "dst": self._task.dst})
