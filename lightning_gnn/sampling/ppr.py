"""Sampling by personalised PageRank, approximated by pushes (Andersen, Chung and Lang, 2006)."""

import numpy as np

from lightning_gnn.errors import InputError, check_int
from lightning_gnn.kernels.cpu.pagerank import PushTable
from lightning_gnn.sampling.context import SamplingContext
from lightning_gnn.sampling.node_set import NodeSet
from lightning_gnn.sampling.sampler import Sampler
from lightning_gnn.sampling.subgraph import Subgraph

# The seeds are taken in groups whose tables have about this many rows at most. That bounds the
# memory, and changes no result: each seed's pushes are its own.
_ROWS_AT_ONCE = 1 << 21
_SMALLEST_SETTING = 1e-9


class PPRSampler(Sampler):
    """Gives each seed a subgraph of its own: its top nodes by personalised PageRank, with all
    edges between them.

    The walk starts at the seed and goes against the flow of messages, along a uniformly chosen
    edge of any relation. Nothing is drawn, so a seed's subgraph changes only with the hidden
    edges. It samples on the CPU, and neither by time nor in cooperative mode.

    Args:
        k: The nodes in each subgraph, at most, with the seed among them.
        alpha: The chance that the walk restarts at each step. Higher keeps it nearer the seed.
        epsilon: A node passes on its mass while that exceeds `epsilon` for each of its edges.
            A seed then costs its own degree plus at most 1 / (alpha * epsilon) edges.
        num_layers: The number of `batch.blocks`. `GNN` and `batch.blocks_for` take any depth.

    Example:
        >>> data = lg.GraphDataModule(graph, sampler=lg.PPRSampler(k=8), batch_size=4)
        >>> len(next(iter(data.train_dataloader())).input_ids) <= 4 * 8
        True
    """

    def __init__(
        self, k: int = 32, *, alpha: float = 0.15, epsilon: float = 1e-4, num_layers: int = 2
    ) -> None:
        super().__init__(check_int("num_layers", num_layers, 0))
        self.k = check_int("k", k, 1)
        self.alpha = _check_share("alpha", alpha)
        self.epsilon = _check_share("epsilon", epsilon)

    def sample(self, seeds: dict[str, NodeSet], context: SamplingContext) -> Subgraph:
        group_size = max(int(_ROWS_AT_ONCE * self.epsilon), 1)
        chosen = []
        for nodes in seeds.values():
            for start in range(0, len(nodes), group_size):
                chosen += self._top_nodes(nodes[start : start + group_size], context)
        return context.induced_subgraph(chosen)

    def _top_nodes(self, seeds: NodeSet, context: SamplingContext) -> list[NodeSet]:
        assert seeds.seed is not None
        types = context.graph.schema.node_types
        table = PushTable([context.graph.num_nodes(name) for name in types])
        ones = np.ones(len(seeds))
        table.add(types.index(seeds.node_type), seeds.seed.numpy(), seeds.ids.numpy(), ones)

        # The seed always pushes once, so that even a hub has neighbours to rank.
        self._push(table, 0.0, context)
        while self._push(table, self.epsilon, context):
            pass

        best = table.best_rows(self.k)
        return [self._nodes(table, rows, name, context) for name, rows in zip(types, best)]

    def _push(self, table: PushTable, threshold: float, context: SamplingContext) -> bool:
        """Push all at once from every node above the threshold. Returns whether any had edges."""
        types = context.graph.schema.node_types
        pushes = []
        for name, rows in zip(types, table.rows_above(threshold)):
            relations = [relation for relation in context.relations if relation[2] == name]
            if len(rows) == 0 or not relations:
                continue
            nodes = self._nodes(table, rows, name, context)
            degrees = np.sum([context.degrees(nodes, r).numpy() for r in relations], axis=0)
            is_active = (degrees > 0) & (table.residuals[rows] > threshold * degrees)
            if is_active.any():
                shares = (1 - self.alpha) * table.take(rows[is_active]) / degrees[is_active]
                pushes.append((nodes[is_active], relations, shares))

        for nodes, relations, shares in pushes:
            assert nodes.seed is not None
            for relation in relations:
                edges = context.neighbors(nodes, relation)
                dst = edges.dst.numpy()
                seed = nodes.seed.numpy()[dst]
                table.add(types.index(relation[0]), seed, edges.src.numpy(), shares[dst])
        return bool(pushes)

    def _nodes(
        self, table: PushTable, rows: np.ndarray, node_type: str, context: SamplingContext
    ) -> NodeSet:
        seed, ids = table.pairs(rows)
        return context.nodes(node_type, ids, seed)


def _check_share(option: str, value: float) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not _SMALLEST_SETTING <= value < 1:
        raise InputError(
            f"{option} must be a number from {_SMALLEST_SETTING} and below 1, not {value!r}."
        )
    return float(value)
