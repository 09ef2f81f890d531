"""The standard workload in PyG, with pyg-lib's sampler and trimmed layers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NeighborSampler
from worker import load_arrays, serve, time_batches
from workload import BATCH_SIZE, CLASSES, FANOUTS, FEATURES, HIDDEN


def loss_of(model: GraphSAGE, batch: Data) -> torch.Tensor:
    out = model(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    return F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])


def contestant(build: Path) -> Callable[..., dict[str, float]]:
    data = {name: torch.from_numpy(array) for name, array in load_arrays(build).items()}
    dst = torch.repeat_interleave(data["indptr"].diff().long())
    edge_index = torch.stack([data.pop("indices").long(), dst])
    bare = Data(edge_index=edge_index, num_nodes=len(data["x"]))
    full = Data(edge_index=edge_index, x=data["x"], y=data["y"])
    sampler = NeighborSampler(bare, FANOUTS, is_sorted=True)
    model = GraphSAGE(FEATURES, HIDDEN, len(FANOUTS), CLASSES)
    optimizer = torch.optim.Adam(model.parameters())

    def measure(
        stage: str, warmup: int, count: int, workers: int, threads: int
    ) -> dict[str, float]:
        torch.set_num_threads(threads)
        loader = NeighborLoader(
            bare if stage == "sample" else full,
            FANOUTS,
            input_nodes=data["train"],
            neighbor_sampler=sampler,
            batch_size=BATCH_SIZE,
            shuffle=True,
            num_workers=workers,
        )

        def step(batch: Any) -> tuple[int, int]:
            if stage == "train":
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
            return batch.num_nodes, batch.num_edges

        return time_batches(loader, step, warmup, count)

    return measure


if __name__ == "__main__":
    serve(contestant)
