"""The standard workload in DGL GraphBolt 2.1."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dgl.graphbolt as gb
import torch
import torch.nn.functional as F
from dgl.nn import SAGEConv
from worker import load_arrays, serve, time_batches
from workload import BATCH_SIZE, FANOUTS, LAYER_SIZES, LINK_FANOUTS


def contestant(build: Path) -> Callable[..., dict[str, float]]:
    data = {name: torch.from_numpy(array) for name, array in load_arrays(build).items()}
    graph = gb.fused_csc_sampling_graph(data["indptr"], data["indices"])
    features = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(data["x"])})
    seeds = gb.ItemSet((data["train"].int(), data["y"][data["train"]]), ("seed_nodes", "labels"))
    convs = torch.nn.ModuleList(SAGEConv(a, b, "mean") for a, b in LAYER_SIZES)
    optimizer = torch.optim.Adam(convs.parameters())

    edges = torch.randint(len(data["indices"]), (200 * BATCH_SIZE,), dtype=data["indptr"].dtype)
    dst = torch.searchsorted(data["indptr"], edges, right=True).int() - 1
    positives = gb.ItemSet(torch.stack([data["indices"][edges], dst], 1), "node_pairs")

    def sampled(stage: str) -> Any:
        if stage.startswith("link"):
            pipe = gb.ItemSampler(positives, BATCH_SIZE, shuffle=True)
            pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, LINK_FANOUTS)
            return pipe.transform(partial(gb.exclude_seed_edges, include_reverse_edges=True))
        pipe = gb.ItemSampler(seeds, BATCH_SIZE, shuffle=True)
        sample = pipe.sample_layer_neighbor if stage.startswith("labor") else pipe.sample_neighbor
        return sample(graph, FANOUTS)

    def measure(
        stage: str, warmup: int, count: int, workers: int, threads: int
    ) -> dict[str, float]:
        torch.set_num_threads(threads)
        pipe = sampled(stage)
        if not stage.endswith("sample"):
            pipe = pipe.fetch_feature(features, node_feature_keys=["x"])

        def step(batch: Any) -> tuple[int, int]:
            if stage == "train":
                h = batch.node_features["x"]
                for i, (conv, block) in enumerate(zip(convs, batch.blocks)):
                    h = conv(block, h.relu() if i else h)
                optimizer.zero_grad()
                F.cross_entropy(h, batch.labels).backward()
                optimizer.step()
            edges = sum(len(hop.sampled_csc.indices) for hop in batch.sampled_subgraphs)
            return len(batch.input_nodes), edges

        return time_batches(gb.DataLoader(pipe, num_workers=workers), step, warmup, count)

    return measure


if __name__ == "__main__":
    serve(contestant)
