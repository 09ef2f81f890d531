"""Predict links with a module of your own. Friends are mostly in the same club."""

import lightning as L
import torch
import torch.nn.functional as F

import lightning_gnn as lg


class Model(L.LightningModule):
    def __init__(self, schema):
        super().__init__()
        self.gnn = lg.nn.GNN(schema, "gcn", hidden_size=64)
        self.ranks = lg.RankMetrics(ks=[3])

    def forward(self, batch):
        h = self.gnn(batch)
        return (h[batch.pairs[0]] * h[batch.pairs[1]]).sum(1)

    def training_step(self, batch, _):
        each = F.binary_cross_entropy_with_logits(self(batch), batch.pair_labels, reduction="none")
        return batch.mean(batch.by_seed(each))

    def test_step(self, batch, _):
        self.ranks.update(self(batch), batch.pair_labels, batch.pair_seed)

    def on_test_epoch_end(self):
        self.log_dict(self.ranks.compute())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
person = torch.randint(1000, (4000,))
friends = torch.stack([person, person // 20 * 20 + torch.randint(20, (4000,))])
graph = lg.Graph.from_tensors(torch.cat([friends, friends.flip(0)], 1))

data = lg.GraphDataModule(graph, lg.LinkTask(negatives=2), lg.NeighborSampler([10, 10]))
model, trainer = (
    Model(data.schema),
    L.Trainer(max_epochs=3, limit_val_batches=0, logger=False, enable_checkpointing=False),
)
trainer.fit(model, data)
print("hits@3", trainer.test(model, data)[0]["hits@3"])
