"""Retrieve what users will buy, from what they have viewed. Each keeps to one aisle."""

import lightning as L
import torch

import lightning_gnn as lg

torch.manual_seed(0)
VIEWS, VIEWED = ("user", "views", "item"), ("item", "viewed_by", "user")
user = torch.arange(1000).repeat(4)
pairs = torch.stack([user, user % 30 * 10 + torch.randint(10, (4000,))])
views, buys = pairs.split([3000, 1000], dim=1)
x = {"item": torch.eye(30).repeat_interleave(10, 0) + 0.05 * torch.randn(300, 30)}
graph = lg.Graph.from_tensors({VIEWS: views, VIEWED: views.flip(0)}, x=x, positives={VIEWS: buys})

data = lg.GraphDataModule(graph, lg.AnchorTask(), lg.NeighborSampler([10, 10]), batch_size=128)
model = lg.AnchorPredictor(data.schema, "gcn", hidden_size=32, featureless="constant", lr=0.01)
trainer = L.Trainer(max_epochs=4, logger=False, enable_checkpointing=False)
trainer.fit(model, data)
print("recall@10", trainer.test(model, data)[0]["test/recall@10"])
