"""A LightningModule of your own, on tensors. Try: python own_model.py --devices 2 --strategy ddp"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F

import lightning_gnn as lg


class Model(L.LightningModule):
    def __init__(self, schema):
        super().__init__()
        sizes = (schema.feature_size(), 32)
        self.convs = torch.nn.ModuleList(lg.nn.SAGEConv(size, 32) for size in sizes)
        self.head = torch.nn.Linear(32, schema.num_classes())

    def forward(self, batch):
        h = batch.x
        for conv, block in zip(self.convs, batch.blocks_for(len(self.convs))):
            h = conv(block.inputs(h), block.edge_index).relu()
        return self.head(batch.outputs(h))

    def training_step(self, batch, _):
        return batch.mean(F.cross_entropy(self(batch), batch.y, reduction="none"))

    def test_step(self, batch, _):
        self.log("accuracy", batch.mean(self(batch).argmax(1) == batch.y), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def make_graph(nodes=3000):
    """A node's label says whether its neighbours' first feature is positive on average."""
    src, dst = torch.randint(nodes, (5 * nodes,)), torch.arange(nodes).repeat(5)
    x = torch.randn(nodes, 4)
    y = torch.zeros(nodes).index_add(0, dst, x[src, 0]) > 0
    train, test = torch.arange(nodes).split([nodes - 500, 500])
    return lg.Graph.from_tensors(torch.stack([src, dst]), x=x, y=y, train=train, test=test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--strategy", default="auto")
    torch.manual_seed(0)  # every rank must make the same graph
    data = lg.GraphDataModule(make_graph(), sampler=lg.NeighborSampler([5, 5]), batch_size=64)
    model = Model(data.schema)
    options = vars(parser.parse_args())
    trainer = L.Trainer(max_epochs=5, logger=False, enable_checkpointing=False, **options)
    trainer.fit(model, data)
    accuracy = trainer.test(model, data, verbose=False)[0]["accuracy"]
    if trainer.is_global_zero:
        print("accuracy", accuracy)
