"""The standard graph under PyG's `ShaDowKHopSampler`, which needs torch-sparse."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch_geometric.data import Data
from torch_geometric.loader import ShaDowKHopSampler
from torch_sparse import SparseTensor
from worker import load_arrays, serve, time_batches
from workload import SHADOW_FANOUTS


def contestant(build: Path, batch_size: int) -> Callable[..., dict[str, float]]:
    arrays = {name: torch.from_numpy(array) for name, array in load_arrays(build).items()}
    count = len(arrays["indptr"]) - 1
    # As `adj_t`, it need not sort the edges, nor turn each batch into an `edge_index`.
    adj_t = SparseTensor(
        rowptr=arrays["indptr"].long(),
        col=arrays["indices"].long(),
        sparse_sizes=(count, count),
        is_sorted=True,
    )
    graph, seeds = Data(adj_t=adj_t, num_nodes=count), arrays["train"]
    (fanout,) = set(SHADOW_FANOUTS)  # it takes one for all hops

    def measure(
        stage: str, warmup: int, count: int, workers: int, threads: int
    ) -> dict[str, float]:
        torch.set_num_threads(threads)
        loader = ShaDowKHopSampler(
            graph,
            len(SHADOW_FANOUTS),
            fanout,
            seeds,
            batch_size=batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
        )
        return time_batches(loader, lambda b: (len(b.batch), b.adj_t.nnz()), warmup, count)

    return measure


if __name__ == "__main__":
    serve(contestant)
