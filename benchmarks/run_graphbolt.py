"""The stages in DGL GraphBolt 2.1."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import arrays
import dgl
import dgl.graphbolt as gb
import torch
import torch.nn.functional as F
from dgl.nn import HeteroGraphConv, SAGEConv
from stages import Stage
from stopwatch import Sizes
from worker import Peer, serve
from workload import LINK_POSITIVES


def labelled_seeds(build: Path) -> gb.ItemSet:
    train = torch.from_numpy(arrays.load_nodes(build, "train"))
    labels = torch.from_numpy(arrays.load_nodes(build, "label"))
    return gb.ItemSet((train.int(), labels[train]), ("seed_nodes", "labels"))


def stack(stage: Stage, in_size: int, layer: Callable[[int, int], Any]) -> torch.nn.ModuleList:
    widths = [in_size, *[stage.hidden] * (len(stage.fanouts) - 1), stage.classes]
    return torch.nn.ModuleList(layer(a, b) for a, b in pairwise(widths))


def sage(in_size: int, out_size: int) -> SAGEConv:
    return SAGEConv(in_size, out_size, "mean")


def typed_sizes(batch: gb.MiniBatch) -> Sizes:
    parts = (csc for hop in batch.sampled_subgraphs for csc in hop.sampled_csc.values())
    return sum(map(len, batch.input_nodes.values())), sum(len(csc.indices) for csc in parts)


class Homogeneous(Peer):
    def __init__(self, build: Path) -> None:
        super().__init__(build)
        self.indptr, self.indices = map(torch.from_numpy, arrays.load_csc(build))
        self.graph = gb.fused_csc_sampling_graph(self.indptr, self.indices)

    @cached_property
    def x(self) -> torch.Tensor:
        return torch.from_numpy(arrays.load_features(self.build))

    def loader(self, stage: Stage, workers: int) -> gb.DataLoader:
        pipe = self._links(stage) if stage.task == "link" else self._nodes(stage)
        if stage.action != "sample":
            features = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(self.x)})
            pipe = pipe.fetch_feature(features, node_feature_keys=["x"])
        return gb.DataLoader(pipe, num_workers=workers)

    def _nodes(self, stage: Stage) -> Any:
        pipe = gb.ItemSampler(labelled_seeds(self.build), stage.batch_size, shuffle=True)
        samplers = {"neighbor": pipe.sample_neighbor, "labor": pipe.sample_layer_neighbor}
        return samplers[stage.sampler](self.graph, stage.fanouts)

    def _links(self, stage: Stage) -> Any:
        edges = torch.randint(len(self.indices), (LINK_POSITIVES,), dtype=self.indptr.dtype)
        dst = torch.searchsorted(self.indptr, edges, right=True).int() - 1
        positives = gb.ItemSet(torch.stack([self.indices[edges], dst], 1), "node_pairs")
        pipe = gb.ItemSampler(positives, stage.batch_size, shuffle=True)
        pipe = pipe.sample_uniform_negative(self.graph, 1)
        pipe = pipe.sample_neighbor(self.graph, stage.fanouts)
        return pipe.transform(partial(gb.exclude_seed_edges, include_reverse_edges=True))

    def model(self, stage: Stage) -> torch.nn.ModuleList:
        return stack(stage, self.x.shape[1], sage)

    def loss(self, model: torch.nn.ModuleList, batch: gb.MiniBatch) -> torch.Tensor:
        h = batch.node_features["x"]
        for i, (conv, block) in enumerate(zip(model, batch.blocks)):
            h = conv(block, h.relu() if i else h)
        return F.cross_entropy(h, batch.labels)

    def sizes(self, batch: gb.MiniBatch) -> Sizes:
        edges = sum(len(hop.sampled_csc.indices) for hop in batch.sampled_subgraphs)
        return len(batch.input_nodes), edges


class Typed(Peer):
    def __init__(self, build: Path) -> None:
        super().__init__(build)
        names = arrays.node_types(build)
        self.target = names[0]
        self.relations = arrays.relations(build)
        self.x = {t: torch.from_numpy(arrays.load_features(build, i)) for i, t in enumerate(names)}
        pairs = {}
        for i, relation in enumerate(self.relations):
            pairs[relation] = tuple(torch.from_numpy(arrays.load_edge_index(build, i)))
        counts = {name: len(rows) for name, rows in self.x.items()}
        self.graph = gb.from_dglgraph(dgl.heterograph(pairs, counts, torch.int32))

    def loader(self, stage: Stage, workers: int) -> gb.DataLoader:
        seeds = gb.ItemSetDict({self.target: labelled_seeds(self.build)})
        fanouts = [torch.tensor([fanout] * len(self.relations)) for fanout in stage.fanouts]
        pipe = gb.ItemSampler(seeds, stage.batch_size, shuffle=True)
        pipe = pipe.sample_neighbor(self.graph, fanouts)
        if stage.action != "sample":
            stores = {("node", name, "x"): gb.TorchBasedFeature(x) for name, x in self.x.items()}
            pipe = pipe.fetch_feature(gb.BasicFeatureStore(stores), {t: ["x"] for t in self.x})
        return gb.DataLoader(pipe, num_workers=workers)

    def model(self, stage: Stage) -> torch.nn.ModuleList:
        def layer(in_size: int, out_size: int) -> HeteroGraphConv:
            return HeteroGraphConv({name: sage(in_size, out_size) for _, name, _ in self.relations})

        return stack(stage, self.x[self.target].shape[1], layer)

    def loss(self, model: torch.nn.ModuleList, batch: gb.MiniBatch) -> torch.Tensor:
        h = {name: batch.node_features[name, "x"] for name in self.x}
        for i, (conv, block) in enumerate(zip(model, batch.blocks)):
            if i:
                h = {name: rows.relu() for name, rows in h.items()}
            h = conv(block, h)
        return F.cross_entropy(h[self.target], batch.labels[self.target])

    def sizes(self, batch: gb.MiniBatch) -> Sizes:
        return typed_sizes(batch)


class Temporal(Peer):
    """It draws uniformly, and does not deduplicate nodes."""

    def __init__(self, build: Path) -> None:
        super().__init__(build)
        names, relations = arrays.node_types(build), arrays.relations(build)
        self.target, self.relations = names[0], relations
        pairs = {}
        for i, relation in enumerate(relations):
            pairs[relation] = tuple(torch.from_numpy(arrays.load_edge_index(build, i)))
        graph = dgl.heterograph(
            pairs, {t: arrays.count_nodes(build, i) for i, t in enumerate(names)}
        )
        for i, relation in enumerate(relations):
            times = torch.from_numpy(arrays.load_edge_times(build, i))
            graph.edges[relation].data["time"] = times.long()
        self.graph = gb.from_dglgraph(graph)

    def loader(self, stage: Stage, workers: int) -> gb.DataLoader:
        train = torch.from_numpy(arrays.load_nodes(self.build, "train")).long()
        times = torch.from_numpy(arrays.load_nodes(self.build, "time")).long()
        seeds = gb.ItemSet((train, times[train]), ("seed_nodes", "timestamp"))
        fanouts = [torch.tensor([fanout] * len(self.relations)) for fanout in stage.fanouts]
        pipe = gb.ItemSampler(gb.ItemSetDict({self.target: seeds}), stage.batch_size, shuffle=True)
        pipe = gb.TemporalNeighborSampler(
            pipe, self.graph, fanouts, edge_timestamp_attr_name="time"
        )
        return gb.DataLoader(pipe, num_workers=workers)

    def sizes(self, batch: gb.MiniBatch) -> Sizes:
        return typed_sizes(batch)


def open_dataset(build: Path) -> Peer:
    if "order" in arrays.node_types(build):
        return Temporal(build)
    return Homogeneous(build) if len(arrays.relations(build)) == 1 else Typed(build)


if __name__ == "__main__":
    serve(open_dataset, packages=["dgl"])
