"""An existing PyG model on our loader. Needs: pip install torch-geometric"""

import torch
import torch.nn.functional as F
from own_model import make_graph
from torch_geometric.nn import GraphSAGE

import lightning_gnn as lg

torch.manual_seed(0)
data = lg.GraphDataModule(make_graph(), sampler=lg.NeighborSampler([5, 5]), batch_size=64)
model = GraphSAGE(data.schema.feature_size(), 32, 2, data.schema.num_classes())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def logits(batch):
    merged = batch.to_pyg()
    return model(merged.x, merged.edge_index)[: merged.batch_size]


for _ in range(5):
    for batch in data.train_dataloader():
        optimizer.zero_grad()
        F.cross_entropy(logits(batch), batch.y).backward()
        optimizer.step()

hits = torch.cat([logits(batch).argmax(1) == batch.y for batch in data.test_dataloader()])
print("accuracy", hits.float().mean().item())
