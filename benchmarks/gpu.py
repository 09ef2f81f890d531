"""The standard workload on one GPU: each placement, two baselines, and the floors.

It needs neither Hydra nor pyarrow. From a checkout: PYTHONPATH=. python benchmarks/gpu.py
"""

import argparse
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from workload import BATCH_SIZE, CLASSES, FANOUTS, FEATURES, HIDDEN, generate

import lightning_gnn as lg
from lightning_gnn.features.device_store import DeviceStore
from lightning_gnn.kernels.device import open_device


def make_graph(scale: float) -> lg.Graph:
    data = generate(scale)
    ends, order = np.stack([data["a"], data["b"]]).astype(np.int32), np.argsort(data["id"])
    by_id = {"x": data["x"][order], "y": data["label"][order], "train": data["train"][order]}
    return lg.Graph.from_tensors(np.concatenate([ends, ends[::-1]], axis=1), **by_id)


def forever(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.device = args, torch.device(args.device)
        self.graph = make_graph(args.scale)
        self.store = self.graph.edge_stores[self.graph.schema.relation()]
        self.x = self.graph.node_features()["x"]
        options = {"hidden_size": HIDDEN, "num_layers": len(FANOUTS), "out_size": CLASSES}
        self.train = self.trainer(
            lg.nn.GNN(self.graph.schema, **options),
            lambda model, batch: F.cross_entropy(model(batch), batch.y),
        )

    def trainer(self, model: torch.nn.Module, loss: Callable[..., Any]) -> Callable[[Any], None]:
        optimizer = torch.optim.Adam(model.to(self.device).parameters())

        def step(batch: Any) -> None:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()

        return step

    def ms(self, items: Iterable[Any], step: Callable[[Any], Any] = id) -> float:
        """Per item, after a warm-up, with the device idle at both ends."""
        iterator, marks = iter(items), []
        for count in (self.args.batches // 4 + 1, self.args.batches):
            for item in itertools.islice(iterator, count):
                step(item)
            open_device(self.device).drain()
            marks.append(time.perf_counter())
        return 1e3 * (marks[1] - marks[0]) / self.args.batches

    def data(self, placement: lg.Placement, **options: Any) -> lg.GraphDataModule:
        options |= {"batch_size": self.args.batch_size, "device": self.device, "drop_last": True}
        sampler = lg.NeighborSampler(FANOUTS)
        return lg.GraphDataModule(self.graph, sampler=sampler, placement=placement, **options)

    def model_alone(self) -> float:
        data = self.data(lg.Placement("device", "device"))
        batches = list(itertools.islice(forever(data.train_dataloader()), 4))
        data.teardown()
        return self.ms(forever(batches), self.train)

    def bandwidths(self) -> tuple[float, float]:
        """GB/s of one copy from pinned memory, and of gathering as many rows from it at random."""
        store = DeviceStore(gpu := open_device(self.device))
        try:
            store.pin([self.x], self.graph.file_of)
        except OSError as error:
            print(f"The driver refused to pin the features: {error}")
            return math.nan, math.nan
        index = torch.randperm(len(self.x), device=self.device)[: len(self.x) // 4]
        rows = gpu.pinned((len(index), FEATURES), self.x.dtype)
        copy = self.ms(itertools.repeat(rows), gpu.upload)
        gather = self.ms(itertools.repeat(index), lambda ids: store.start(self.x, ids).result())
        store.close()
        return rows.nbytes / copy / 1e6, rows.nbytes / gather / 1e6

    def ours(self, placement: lg.Placement, **options: Any) -> list[Any]:
        row = []
        for names, step in (([], id), (["x"], id), (["x"], self.train)):
            data = self.data(placement, node_features=names, **options)
            row.append(self.ms(forever(data.train_dataloader()), step))
            data.teardown()
        if data.placement_summary.count(" pinned") < repr(placement).count("pinned"):
            return [None] * 4  # staged copies took over, and must not pass for pinned reads
        return [*row, data.cache_hit_rate]

    def plain_torch(self) -> list[Any]:
        """All on the device: draws with replacement, `torch.unique`, and indexing."""
        arrays = (self.store.indptr, self.store.indices, self.x, self.graph.split("train"))
        indptr, indices, x, train = (torch.as_tensor(array).to(self.device) for array in arrays)

        def sample(_: Any) -> torch.Tensor:
            nodes = train[torch.randint(len(train), (self.args.batch_size,), device=self.device)]
            for fanout in FANOUTS:
                start, degree = indptr[nodes], indptr[nodes + 1] - indptr[nodes]
                offsets = torch.rand(len(nodes), fanout, device=self.device) * degree[:, None]
                found = indices[(start[:, None] + offsets.long())[degree > 0]]
                nodes, _ = torch.cat([nodes, found.flatten()]).unique(return_inverse=True)
            return nodes

        steps = itertools.count()
        return [self.ms(steps, sample), self.ms(steps, lambda i: x[sample(i)]), None, None]

    def pyg(self) -> list[Any] | None:
        """Its usual set-up: worker processes sample and gather, and batches are pinned."""
        try:
            from run_pyg import Data, GraphSAGE, NeighborLoader, loss_of
            from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE
        except ImportError:
            return None
        if not WITH_PYG_LIB and not WITH_TORCH_SPARSE:
            return None
        dst = torch.repeat_interleave(torch.from_numpy(self.store.indptr).diff().long())
        edge_index = torch.stack([torch.from_numpy(self.store.indices).long(), dst])
        loader = NeighborLoader(
            Data(x=self.x, y=self.graph.labels(), edge_index=edge_index),
            FANOUTS,
            input_nodes=self.graph.split("train"),
            batch_size=self.args.batch_size,
            shuffle=True,
            is_sorted=True,
            num_workers=min(os.cpu_count() or 1, 8),
            pin_memory=True,
        )
        train = self.trainer(GraphSAGE(FEATURES, HIDDEN, len(FANOUTS), CLASSES), loss_of)
        batches = (batch.to(self.device, non_blocking=True) for batch in forever(loader))
        return [None, self.ms(batches), self.ms(batches, train), None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda:0", help="cpu, to try it under TRITON_INTERPRET=1"
    )
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    parser.add_argument("--batches", type=int, default=100)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    bench = Bench(args)
    print(
        "Triton's interpreter" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    )
    floor, (copy, gather) = bench.model_alone(), bench.bandwidths()
    print(f"The model alone, on resident batches: {floor:.2f} ms")
    print(f"Pinned copy: {copy:.1f} GB/s; pinned gather: {gather:.1f} GB/s ({gather / copy:.0%})\n")
    print("| Topology, features | Sample, ms | And fetch | Step | Step / model | Cache hits |")
    print("|---|---|---|---|---|---|")

    def show(name: str, row: list[Any]) -> None:
        cells = [*row[:3], row[2] and row[2] / floor, row[3]]
        print(f"| {name} |", *("|" if v is None else f"{v:.2f} |" for v in cells), flush=True)

    places, quarter = ("device", "pinned", "mapped"), bench.x.nbytes // 4
    for topology, features in itertools.product(places, places):
        placement = lg.Placement(topology, features)
        show(f"{topology}, {features}", bench.ours(placement))
    for features in places[1:]:
        placement = lg.Placement("device", features, quarter)
        show(f"device, {features}, a quarter cached", bench.ours(placement))
    show("device, device, no overlap", bench.ours(lg.Placement("device", "device"), overlap=False))
    show("plain torch", bench.plain_torch())
    if row := bench.pyg():
        show("PyG", row)
    else:
        print("\nPyG was skipped: its sampler, pyg-lib or torch-sparse, is not installed.")


if __name__ == "__main__":
    main()
