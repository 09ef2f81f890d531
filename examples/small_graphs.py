"""Classify whole graphs, given as a list of PyG's: is it a ring or a path?"""

import lightning as L
import torch
from torch_geometric.data import Data

import lightning_gnn as lg


def ring_or_path(size, is_path):
    nodes = torch.arange(size - is_path)
    edges = torch.stack([nodes, (nodes + 1) % size])
    return Data(
        edge_index=torch.cat([edges, edges.flip(0)], 1), y=torch.tensor([is_path]), num_nodes=size
    )


torch.manual_seed(0)
graphs = [ring_or_path(3 + i % 7, i % 2) for i in range(300)]

data = lg.GraphDataModule(
    graphs, lg.GraphTask(fold=(0, 10)), lg.NeighborSampler([-1]), batch_size=32
)
model = lg.GraphPredictor(data.schema, "gin", hidden_size=32, num_layers=1, pooling="max", lr=0.01)
trainer = L.Trainer(max_epochs=6, logger=False, enable_checkpointing=False)
trainer.fit(model, data)
print("accuracy", trainer.test(model, data)[0]["test/accuracy"])
