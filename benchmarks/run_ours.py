"""The standard workload in lightning_gnn, through its public interface and with its defaults."""

import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from worker import serve, summary, time_batches
from workload import BATCH_SIZE, CLASSES, FANOUTS, HIDDEN, LINK_FANOUTS

import lightning_gnn as lg

QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def sizes(batch: lg.Batch) -> tuple[int, int]:
    return len(batch.input_ids), sum(len(block.adjacency.indices) for block in batch.blocks)


def datamodule(source: Path | lg.Graph, **options: Any) -> lg.GraphDataModule:
    options.setdefault("sampler", lg.NeighborSampler(FANOUTS))
    return lg.GraphDataModule(source, batch_size=BATCH_SIZE, **options)


class Sage(L.LightningModule):
    """Notes when each step ends, and its sizes."""

    def __init__(self, schema: lg.Schema) -> None:
        super().__init__()
        self.gnn = lg.nn.GNN(schema, hidden_size=HIDDEN, num_layers=len(FANOUTS), out_size=CLASSES)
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


def contestant(build: Path) -> Callable[..., dict[str, float]]:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    graph = lg.Graph.open(build)

    @functools.cache  # a link task splits the edges once, as the peers list their positives once
    def data_for(stage: str) -> lg.GraphDataModule:
        options: dict[str, Any] = {"node_features": [] if stage.endswith("sample") else None}
        if stage.startswith("link"):
            options |= {"task": lg.LinkTask(), "sampler": lg.NeighborSampler(LINK_FANOUTS)}
        if stage.startswith("labor"):
            options["sampler"] = lg.LaborSampler(FANOUTS)
        return datamodule(graph, **options)

    def measure(stage: str, warmup: int, count: int) -> dict[str, float]:
        data = data_for(stage)
        if stage == "train":
            model = Sage(data.schema)
            L.Trainer(accelerator="cpu", max_steps=warmup + count, **QUIET).fit(model, data)
            return model.summary(warmup)

        def step(batch: lg.Batch) -> tuple[int, int]:
            return (len(batch.x), sizes(batch)[1]) if stage.endswith("fetch") else sizes(batch)

        result = time_batches(data.train_dataloader(), step, warmup, count)
        data.teardown()
        return result

    return measure


if __name__ == "__main__":
    serve(contestant)
