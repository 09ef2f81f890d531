"""The standard workload in PyG, with pyg-lib's sampler and trimmed layers."""

import copy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NeighborSampler
from worker import load_arrays, load_typed, serve, time_batches
from workload import BATCH_SIZE, CLASSES, FANOUTS, HIDDEN, LINK_FANOUTS, TYPED_FANOUTS


def loss_of(model: GraphSAGE, batch: Data) -> torch.Tensor:
    out = model(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    return F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])


def typed_loaders(build: Path, data: dict[str, Any]) -> dict[str, Any]:
    (x, edges), bare = load_typed(build), HeteroData()
    for name, rows in x.items():
        bare[name].num_nodes = len(rows)
    for relation, pairs in edges.items():
        bare[relation].edge_index = torch.from_numpy(pairs)
    full, first = copy.copy(bare), next(iter(x))
    full.set_value_dict("x", {name: torch.from_numpy(rows) for name, rows in x.items()})
    full[first].y, sampler = data["y"], NeighborSampler(bare, TYPED_FANOUTS, is_sorted=True)
    make = partial(NeighborLoader, input_nodes=(first, data["train"]), neighbor_sampler=sampler)
    graphs = {"typed-sample": bare, "typed-fetch": full}
    return {stage: partial(make, graph, TYPED_FANOUTS) for stage, graph in graphs.items()}


def contestant(build: Path, batch_size: int) -> Callable[..., dict[str, float]]:
    data = {name: torch.from_numpy(array) for name, array in load_arrays(build).items()}
    dst = torch.repeat_interleave(data["indptr"].diff().long())
    edge_index = torch.stack([data.pop("indices").long(), dst])
    bare = Data(edge_index=edge_index, num_nodes=len(data["indptr"]) - 1)
    if "x" in data:
        model = GraphSAGE(data["x"].shape[1], HIDDEN, len(FANOUTS), CLASSES)
        optimizer = torch.optim.Adam(model.parameters())

    @cache
    def loader_for(stage: str) -> Any:
        if stage.startswith("typed"):
            return typed_loaders(build, data)[stage]
        if stage == "link-sample":
            positives = edge_index[:, torch.randint(len(dst), (200 * BATCH_SIZE,))]
            options = {"edge_label_index": positives, "neg_sampling_ratio": 1.0, "is_sorted": True}
            return partial(LinkNeighborLoader, bare, LINK_FANOUTS, **options)
        graph = bare if stage == "sample" else Data(data["x"], edge_index, y=data["y"])
        sampler = NeighborSampler(bare, FANOUTS, is_sorted=True)
        return partial(NeighborLoader, graph, FANOUTS, data["train"], neighbor_sampler=sampler)

    def measure(
        stage: str, warmup: int, count: int, workers: int, threads: int
    ) -> dict[str, float]:
        torch.set_num_threads(threads)
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = loader_for(stage)(batch_size=batch_size, shuffle=True, **options)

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
