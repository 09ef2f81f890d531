"""A user's file of parts. The tests copy it into the working directory."""

from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F

import lightning_gnn as lg

Path("imported").touch()


class Walks(lg.Sampler):
    def __init__(self, walks=2):
        super().__init__()
        self.walks = walks

    def sample(self, seeds, context):
        reached = [
            context.neighbors(seeds[relation[2]].repeat(self.walks), relation, 1).sources
            for relation in context.relations
        ]
        return context.induced_subgraph(reached)


class Scaled(lg.Task):
    kind = "node"

    def __init__(self, scale=1.0):
        self.scale = scale

    def targets(self, graph):
        return ["n"]

    def seeds(self, graph, split):
        ids = graph.split("test" if split == "predict" else split, "n")
        return lg.NodeSeeds(graph, {"n": ids}, fields={"weight": self.scale * (1 + ids % 2)})

    def export_columns(self, batch, target, scores, label):
        columns = super().export_columns(batch, target, scores, label)
        return {**columns, "weight": batch.weight["n"], "mark": batch.mark.expand(len(scores))}


def mark(batch, value=0):
    batch.mark = torch.tensor([value])


class Double:
    def __call__(self, batch):
        batch.mark = 2 * batch.mark


class Bare(L.LightningModule):
    def __init__(self, schema, width=4, **others):
        super().__init__()
        self.others = others
        self.gnn = lg.nn.GNN(schema, hidden_size=width, out_size=2)

    def forward(self, batch):
        return self.gnn(batch)["n"]

    def training_step(self, batch, _):
        losses = F.cross_entropy(self(batch), batch.y["n"], reduction="none")
        return batch.mean(losses * batch.weight["n"] if hasattr(batch, "weight") else losses)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Net(Bare):
    def validation_step(self, batch, index):
        self.log("val/loss", self.training_step(batch, index), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test/loss", self.training_step(batch, index), sync_dist=True)

    def layerwise(self):
        return self.gnn.layerwise()


class Saving(lg.NodePredictor):
    def __init__(self, schema, activation):
        super().__init__(schema, hidden_size=4)
        self.hparams["activation"] = activation
