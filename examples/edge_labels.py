"""Classify edges: is a transfer inside one bank, or between two?"""

import lightning as L
import torch

import lightning_gnn as lg

torch.manual_seed(0)
bank = torch.randint(3, (1000,))
transfers = torch.randint(1000, (2, 8000))
x = torch.eye(3)[bank] + 0.1 * torch.randn(1000, 3)
inside = bank[transfers[0]] == bank[transfers[1]]
graph = lg.Graph.from_tensors(transfers, x=x, edge_y=inside)

data = lg.GraphDataModule(graph, lg.EdgeTask(), lg.NeighborSampler([5]), batch_size=256)
model = lg.EdgePredictor(data.schema, hidden_size=32, num_layers=1, lr=0.01)
trainer = L.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
trainer.fit(model, data)
print("accuracy", trainer.test(model, data)[0]["test/accuracy"])
