"""The standard workload in lightning_gnn, through its public interface and with its defaults."""

import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from worker import serve, summary, time_batches
from workload import (
    BATCH_SIZE,
    CLASSES,
    FANOUTS,
    HIDDEN,
    LINK_FANOUTS,
    SHADOW_FANOUTS,
    TYPED_FANOUTS,
)

import lightning_gnn as lg

QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def sizes(batch: lg.Batch) -> tuple[int, int]:
    edges = (each.adjacency for block in batch.blocks for each in block.edges.values())
    return sum(len(n.ids) for n in batch.sources.values()), sum(len(e.indices) for e in edges)


def datamodule(source: Path | lg.Graph, **options: Any) -> lg.GraphDataModule:
    options.setdefault("sampler", lg.NeighborSampler(FANOUTS))
    return lg.GraphDataModule(source, **{"batch_size": BATCH_SIZE, **options})


def pyg_gat(in_size: int, out_size: int) -> torch.nn.Module:
    """With the heads that our "gat" has."""
    from torch_geometric.nn import GATConv

    heads = 4 if out_size == HIDDEN else 1
    return GATConv(in_size, out_size // heads, heads)


LAYERS = {"train": "sage", "gat-train": "gat", "pyg-gat-train": pyg_gat}


class Model(L.LightningModule):
    """Notes when each step ends, and its sizes."""

    def __init__(self, schema: lg.Schema, layer: Any) -> None:
        super().__init__()
        self.gnn = lg.nn.GNN(
            schema, layer, hidden_size=HIDDEN, num_layers=len(FANOUTS), out_size=CLASSES
        )
        self.ends: list[float] = []
        self.sizes: list[tuple[int, int]] = []

    def training_step(self, batch: lg.Batch, _: int) -> torch.Tensor:
        return batch.mean(F.cross_entropy(self.gnn(batch), batch.y, reduction="none"))

    def on_train_batch_end(self, outputs: Any, batch: lg.Batch, _: int) -> None:
        self.ends.append(time.perf_counter())
        self.sizes.append(sizes(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())

    def summary(self, warmup: int) -> dict[str, float]:
        return summary(self.ends[-1] - self.ends[warmup - 1], self.sizes[warmup:])


def products(batch: lg.Batch, warmup: int, count: int) -> dict[str, float]:
    """A training step's matrix products alone, by the faster of torch and NumPy."""
    widths, jobs = [batch.x.shape[1], HIDDEN, HIDDEN, CLASSES], []
    for i, block in enumerate(batch.blocks):
        rows, inner, outer = len(block.dst_ids), 2 * widths[i], widths[i + 1]
        x, weight, grad = (
            torch.randn(rows, inner),
            torch.randn(outer, inner),
            torch.randn(rows, outer),
        )
        pairs = [(x, weight.T), (grad.T, x), *[(grad, weight)] * (i > 0)]
        jobs += [(a, b, a @ b) for a, b in pairs]

    def step(multiply: Any) -> tuple[int, int]:
        for job in jobs:
            multiply(*job)  # into memory that is already there
        return sizes(batch)

    ways = (lambda a, b, c: torch.mm(a, b, out=c), lambda *job: np.matmul(*map(np.asarray, job)))
    return min((time_batches([way], step, warmup, count) for way in ways), key=lambda r: r["ms"])


def contestant(build: Path, batch_size: int) -> Callable[..., dict[str, float]]:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    graph = lg.Graph.open(build)

    @functools.cache  # a link task splits the edges once, as the peers list their positives once
    def data_for(stage: str) -> lg.GraphDataModule:
        options: dict[str, Any] = {"node_features": [] if stage.endswith("sample") else None}
        if stage.startswith("link"):
            options |= {"task": lg.LinkTask(), "sampler": lg.NeighborSampler(LINK_FANOUTS)}
        if stage.startswith("labor"):
            options["sampler"] = lg.LaborSampler(FANOUTS)
        if stage.startswith("shadow"):
            options["sampler"] = lg.ShadowSampler(SHADOW_FANOUTS, num_layers=2)
        if stage.startswith("typed"):
            options["sampler"] = lg.NeighborSampler(TYPED_FANOUTS)
        return datamodule(graph, batch_size=batch_size, **options)

    def measure(stage: str, warmup: int, count: int) -> dict[str, float]:
        data = data_for(stage)
        if stage == "products":
            return products(next(iter(data.train_dataloader())), warmup, count)
        if stage in LAYERS:
            model = Model(data.schema, LAYERS[stage])
            L.Trainer(accelerator="cpu", max_steps=warmup + count, **QUIET).fit(model, data)
            return model.summary(warmup)

        def step(batch: lg.Batch) -> tuple[int, int]:
            if stage.endswith("fetch"):
                _ = batch.x
            if stage.startswith("shadow"):  # whose first block has all edges
                return len(batch.input_ids), len(batch.blocks[0].adjacency.indices)
            return sizes(batch)

        result = time_batches(data.train_dataloader(), step, warmup, count)
        data.teardown()
        return result

    return measure


if __name__ == "__main__":
    serve(contestant)
