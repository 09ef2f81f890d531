"""Tasks as a user would write them."""

import torch

import lightning_gnn as lg


class Weighted(lg.Task):
    """The dataset's labels, with a weight for each seed."""

    kind = "node"

    def targets(self, graph):
        return [name for name, node in graph.schema.nodes.items() if node.label]

    def seeds(self, graph, split):
        (name,) = self.targets(graph)
        ids = graph.split("test" if split == "predict" else split, name)
        return lg.NodeSeeds(graph, {name: ids}, fields={"weight": {name: ids / 10}})


class PairSeeds(lg.SeedSet):
    def __init__(self, graph, edges, held_out):
        self.relation = graph.schema.relation()
        self.edges = torch.as_tensor(edges)
        self.src, self.dst = graph.find_edges(edges)
        self.excluder = lg.EdgeExcluder(graph, [self.relation])
        pairs = self.excluder.hold_out_pairs(self.relation, *graph.find_edges(held_out))
        self.messages = lg.MessageGraph(graph, pairs)

    def __len__(self):
        return len(self.edges)

    def take(self, step):
        mine, everyones = step.local_positions, step.positions
        src, dst = self.src[mine], self.dst[mine]
        return lg.Seeds(
            {"pair": self.edges[mine]},
            {"pair": (src - dst).float()},
            outputs={"node": torch.cat([src, dst])},
            fields={"ends": torch.stack([src, dst]), "note": "text"},
            hidden=self.excluder.hide_pairs(
                self.relation, self.src[everyones], self.dst[everyones]
            ),
        )


class Differences(lg.Task):
    """Seeds that are neither nodes nor a built-in task's edges, with columns of their own."""

    def targets(self, graph):
        return ["pair"]

    def seeds(self, graph, split):
        edges = {"train": range(30), "val": range(30, 35)}.get(split, range(35, 42))
        return PairSeeds(graph, edges, held_out=range(30, 42))

    def export_columns(self, batch, target, scores, label):
        return {"a": batch.ends[0], "b": batch.ends[1], "difference": scores}
