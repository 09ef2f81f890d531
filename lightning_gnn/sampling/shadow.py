"""ShaDow sampling (Zeng et al., 2021): a deep model on a shallow subgraph around each seed."""

from lightning_gnn.errors import check_int
from lightning_gnn.graph.graph import Graph
from lightning_gnn.sampling.context import SamplingContext
from lightning_gnn.sampling.fanouts import (
    Fanouts,
    by_relation,
    check_draw_options,
    check_fanouts,
    parse_fanouts,
)
from lightning_gnn.sampling.node_set import NodeSet
from lightning_gnn.sampling.sampler import Sampler
from lightning_gnn.sampling.subgraph import Subgraph


class ShadowSampler(Sampler):
    """Gives each seed a subgraph of its own: its sampled neighbourhood, with all edges inside it.

    The model's depth is then free of the number of hops. It samples on the CPU, and not in
    cooperative mode.

    Args:
        fanouts: As for `NeighborSampler`. A hop expands the nodes that the one before has added.
        num_layers: The number of `batch.blocks`. Defaults to the number of fan-outs. `GNN` and
            `batch.blocks_for` take any depth, whatever this is.
        replace, weighted, temporal: As for `NeighborSampler`.

    Example:
        >>> data = lg.GraphDataModule(graph, sampler=lg.ShadowSampler([10, 5]))
        >>> gnn = lg.nn.GNN(data.schema, hidden_size=16, num_layers=5)
        >>> batch = next(iter(data.train_dataloader()))
        >>> gnn(batch).shape == (batch.batch_size, 16)
        True
    """

    supports_time = True

    def __init__(
        self,
        fanouts: Fanouts = (10, 5),
        *,
        num_layers: int | None = None,
        replace: bool = False,
        weighted: bool = False,
        temporal: str | None = None,
    ) -> None:
        self.fanouts = parse_fanouts(fanouts)
        if num_layers is None:
            num_layers = len(self.fanouts)
        super().__init__(check_int("num_layers", num_layers, 0))
        check_draw_options(replace, weighted, temporal)
        self.replace = bool(replace)
        self.weighted = bool(weighted)
        self.temporal = temporal

    def bind(self, graph: Graph) -> None:
        super().bind(graph)
        check_fanouts(self.fanouts, self.weighted, graph)

    def sample(self, seeds: dict[str, NodeSet], context: SamplingContext) -> Subgraph:
        reached = dict(seeds)
        frontier = dict(seeds)
        for hop in range(len(self.fanouts)):
            found = self._neighbors(hop, frontier, context)
            if hop == len(self.fanouts) - 1:
                return context.induced_subgraph([*reached.values(), *found])
            for node_type, known in reached.items():
                of_type = [nodes for nodes in found if nodes.node_type == node_type]
                reached[node_type], _ = context.compact([known, *of_type])
                frontier[node_type] = reached[node_type][len(known) :]
        return context.induced_subgraph([])  # without fan-outs, each seed is alone

    def _neighbors(
        self, hop: int, frontier: dict[str, NodeSet], context: SamplingContext
    ) -> list[NodeSet]:
        edges = context.all_neighbors(
            frontier,
            by_relation(self.fanouts[hop], context.graph.schema),
            purpose=hop,
            replace=self.replace,
            weighted=self.weighted,
            latest=self.temporal == "latest",
        )
        return [each.sources for each in edges]
