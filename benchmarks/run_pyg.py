"""The stages in PyG, with pyg-lib's sampler and trimmed layers."""

import copy
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import arrays
import numpy as np
import torch
import torch.nn.functional as F
from stages import Stage
from stopwatch import Sizes
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.nn import GraphSAGE, HeteroConv, SAGEConv
from torch_geometric.sampler import NeighborSampler
from torch_geometric.utils import trim_to_layer
from worker import Peer, serve
from workload import LINK_POSITIVES

STRATEGIES = {"temporal-latest": "last", "temporal-uniform": "uniform"}


def loss_of(model: GraphSAGE, batch: Data) -> torch.Tensor:
    out = model(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    return F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])


def loader_options(stage: Stage, workers: int) -> dict[str, Any]:
    return {
        "num_neighbors": stage.fanouts,
        "batch_size": stage.batch_size,
        "shuffle": True,
        "num_workers": workers,
        "persistent_workers": workers > 0,
    }


def typed_topology(build: Path) -> HeteroData:
    graph = HeteroData()
    for i, name in enumerate(arrays.node_types(build)):
        graph[name].num_nodes = arrays.count_nodes(build, i)
    for i, relation in enumerate(arrays.relations(build)):
        graph[relation].edge_index = torch.from_numpy(arrays.load_edge_index(build, i))
    return graph


class PyG(Peer):
    def nodes(self, name: str) -> torch.Tensor:
        return torch.from_numpy(arrays.load_nodes(self.build, name))

    def sizes(self, batch: Data | HeteroData) -> Sizes:
        return batch.num_nodes, batch.num_edges


class Homogeneous(PyG):
    def __init__(self, build: Path) -> None:
        super().__init__(build)
        count = len(arrays.load_csc(build)[0]) - 1
        self.bare = Data(
            edge_index=torch.from_numpy(arrays.load_edge_index(build)), num_nodes=count
        )

    @cached_property
    def full(self) -> Data:
        x = torch.from_numpy(arrays.load_features(self.build))
        return Data(x, self.bare.edge_index, y=self.nodes("label"))

    def loader(self, stage: Stage, workers: int) -> Any:
        graph = self.bare if stage.action == "sample" else self.full
        options = loader_options(stage, workers) | {"is_sorted": True}
        if stage.task == "node":
            return NeighborLoader(graph, input_nodes=self.nodes("train"), **options)
        pairs = graph.edge_index[:, torch.randint(graph.num_edges, (LINK_POSITIVES,))]
        return LinkNeighborLoader(graph, edge_label_index=pairs, neg_sampling_ratio=1.0, **options)

    def model(self, stage: Stage) -> GraphSAGE:
        return GraphSAGE(self.full.x.shape[1], stage.hidden, len(stage.fanouts), stage.classes)

    def loss(self, model: GraphSAGE, batch: Data) -> torch.Tensor:
        return loss_of(model, batch)


class Typed(PyG):
    def __init__(self, build: Path) -> None:
        super().__init__(build)
        self.bare = typed_topology(build)
        self.target = self.bare.node_types[0]
        self.full = copy.copy(self.bare)
        for i, name in enumerate(self.bare.node_types):
            self.full[name].x = torch.from_numpy(arrays.load_features(build, i))
        self.full[self.target].y = self.nodes("label")

    def loader(self, stage: Stage, workers: int) -> NeighborLoader:
        graph = self.bare if stage.action == "sample" else self.full
        seeds = self.target, self.nodes("train")
        options = loader_options(stage, workers)
        return NeighborLoader(graph, input_nodes=seeds, is_sorted=True, **options)

    def model(self, stage: Stage) -> torch.nn.ModuleList:
        in_size = self.full[self.target].x.shape[1]
        widths = [in_size, *[stage.hidden] * (len(stage.fanouts) - 1), stage.classes]
        return torch.nn.ModuleList(
            HeteroConv({relation: SAGEConv(a, b) for relation in self.bare.edge_types})
            for a, b in pairwise(widths)
        )

    def loss(self, model: torch.nn.ModuleList, batch: HeteroData) -> torch.Tensor:
        h, edges = batch.x_dict, batch.edge_index_dict
        node_counts, edge_counts = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        for i, conv in enumerate(model):
            h, edges, _ = trim_to_layer(i, node_counts, edge_counts, h, edges)
            if i:
                h = {name: rows.relu() for name, rows in h.items()}
            h = conv(h, edges)
        seeds = batch[self.target]
        return F.cross_entropy(h[self.target][: seeds.batch_size], seeds.y[: seeds.batch_size])


class Temporal(PyG):
    """pyg-lib finds a cut-off by binary search, so each node's edges must be sorted by time."""

    def __init__(self, build: Path) -> None:
        super().__init__(build)
        self.bare = typed_topology(build)
        self.target = self.bare.node_types[0]
        # Only the sampler gets the times, or the loader would copy them into every batch.
        self.timed = copy.copy(self.bare)
        for i, relation in enumerate(self.bare.edge_types):
            if relation[2] == "order":
                continue  # an order's edges have its own time, so they need no second test
            edges, times = self.bare[relation].edge_index.numpy(), arrays.load_edge_times(build, i)
            order = np.argsort(edges[1] * (int(times.max()) + 1) + times)
            edges[0] = edges[0][order]
            # On the edges, a search reads times in place; on the nodes, it would chase each id.
            self.timed[relation].time = torch.from_numpy(times[order]).long()

    def loader(self, stage: Stage, workers: int) -> NeighborLoader:
        sampler = NeighborSampler(
            self.timed,
            stage.fanouts,
            time_attr="time",
            temporal_strategy=STRATEGIES[stage.sampler],
            is_sorted=True,
        )
        seeds = self.nodes("train").long()
        return NeighborLoader(
            self.bare,
            input_nodes=(self.target, seeds),
            input_time=self.nodes("time")[seeds].long() - 1,  # it admits equal times, and we do not
            time_attr="time",
            neighbor_sampler=sampler,
            **loader_options(stage, workers),
        )


def open_dataset(build: Path) -> Peer:
    if "order" in arrays.node_types(build):
        return Temporal(build)
    return Homogeneous(build) if len(arrays.relations(build)) == 1 else Typed(build)


if __name__ == "__main__":
    serve(open_dataset, packages=("torch_geometric", "pyg_lib"))
