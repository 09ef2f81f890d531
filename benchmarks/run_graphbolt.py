"""The standard workload in DGL GraphBolt 2.1."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import dgl
import dgl.graphbolt as gb
import torch
import torch.nn.functional as F
from dgl.nn import SAGEConv
from worker import load_arrays, load_typed, serve, time_batches
from workload import BATCH_SIZE, CLASSES, FANOUTS, HIDDEN, LINK_FANOUTS, TYPED_FANOUTS


def typed_pipe(build: Path, data: dict[str, Any], batch_size: int) -> Callable[[str], Any]:
    x, edges = load_typed(build)
    pairs = {relation: tuple(torch.from_numpy(each)) for relation, each in edges.items()}
    graph = gb.from_dglgraph(dgl.heterograph(pairs, {t: len(v) for t, v in x.items()}, torch.int32))
    stores = {("node", t, "x"): gb.TorchBasedFeature(torch.from_numpy(v)) for t, v in x.items()}
    items = gb.ItemSet((data["train"].int(), data["y"][data["train"]]), ("seed_nodes", "labels"))
    features, keys = gb.BasicFeatureStore(stores), {name: ["x"] for name in x}

    def make(stage: str) -> Any:
        pipe = gb.ItemSampler(gb.ItemSetDict({next(iter(x)): items}), batch_size, shuffle=True)
        pipe = pipe.sample_neighbor(graph, [torch.tensor([n] * len(edges)) for n in TYPED_FANOUTS])
        return pipe.fetch_feature(features, keys) if stage.endswith("fetch") else pipe

    return make


def total(value: Any, size: Callable[[Any], int]) -> int:
    return sum(map(size, value.values())) if isinstance(value, dict) else size(value)


def contestant(build: Path, batch_size: int) -> Callable[..., dict[str, float]]:
    data = {name: torch.from_numpy(array) for name, array in load_arrays(build).items()}
    graph = gb.fused_csc_sampling_graph(data["indptr"], data["indices"])
    typed = cache(partial(typed_pipe, build, data, batch_size))
    if "x" in data:
        features = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(data["x"])})
        labelled = (data["train"].int(), data["y"][data["train"]])
        seeds = gb.ItemSet(labelled, ("seed_nodes", "labels"))
        widths = pairwise([data["x"].shape[1], HIDDEN, HIDDEN, CLASSES])
        convs = torch.nn.ModuleList(SAGEConv(a, b, "mean") for a, b in widths)
        optimizer = torch.optim.Adam(convs.parameters())

    edges = torch.randint(len(data["indices"]), (200 * BATCH_SIZE,), dtype=data["indptr"].dtype)
    dst = torch.searchsorted(data["indptr"], edges, right=True).int() - 1
    positives = gb.ItemSet(torch.stack([data["indices"][edges], dst], 1), "node_pairs")

    def sampled(stage: str) -> Any:
        if stage.startswith("link"):
            pipe = gb.ItemSampler(positives, batch_size, shuffle=True)
            pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, LINK_FANOUTS)
            return pipe.transform(partial(gb.exclude_seed_edges, include_reverse_edges=True))
        pipe = gb.ItemSampler(seeds, batch_size, shuffle=True)
        sample = pipe.sample_layer_neighbor if stage.startswith("labor") else pipe.sample_neighbor
        return sample(graph, FANOUTS)

    def measure(
        stage: str, warmup: int, count: int, workers: int, threads: int
    ) -> dict[str, float]:
        torch.set_num_threads(threads)
        if stage.startswith("typed"):
            pipe = typed()(stage)
        elif stage.endswith("sample"):
            pipe = sampled(stage)
        else:
            pipe = sampled(stage).fetch_feature(features, node_feature_keys=["x"])

        def step(batch: Any) -> tuple[int, int]:
            if stage == "train":
                h = batch.node_features["x"]
                for i, (conv, block) in enumerate(zip(convs, batch.blocks)):
                    h = conv(block, h.relu() if i else h)
                optimizer.zero_grad()
                F.cross_entropy(h, batch.labels).backward()
                optimizer.step()
            hops = (hop.sampled_csc for hop in batch.sampled_subgraphs)
            edges = sum(total(hop, lambda csc: len(csc.indices)) for hop in hops)
            return total(batch.input_nodes, len), edges

        return time_batches(gb.DataLoader(pipe, num_workers=workers), step, warmup, count)

    return measure


if __name__ == "__main__":
    serve(contestant)
