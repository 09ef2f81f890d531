"""The standard graph under PyG's `ShaDowKHopSampler`, which needs torch-sparse."""

from pathlib import Path

import arrays
import torch
from stages import Stage
from stopwatch import Sizes
from torch_geometric.data import Data
from torch_geometric.loader import ShaDowKHopSampler
from torch_sparse import SparseTensor
from worker import Peer, serve


class Shadow(Peer):
    def __init__(self, build: Path) -> None:
        super().__init__(build)
        indptr, indices = (torch.from_numpy(array).long() for array in arrays.load_csc(build))
        count = len(indptr) - 1
        # As `adj_t`, it need not sort the edges, nor turn each batch into an `edge_index`.
        adj_t = SparseTensor(
            rowptr=indptr, col=indices, sparse_sizes=(count, count), is_sorted=True
        )
        self.graph = Data(adj_t=adj_t, num_nodes=count)
        self.seeds = torch.from_numpy(arrays.load_nodes(build, "train"))

    def loader(self, stage: Stage, workers: int) -> ShaDowKHopSampler:
        (fanout,) = set(stage.fanouts)  # it takes one for all hops
        return ShaDowKHopSampler(
            self.graph,
            len(stage.fanouts),
            fanout,
            self.seeds,
            batch_size=stage.batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
        )

    def sizes(self, batch: Data) -> Sizes:
        return len(batch.batch), batch.adj_t.nnz()


if __name__ == "__main__":
    serve(Shadow, packages=("torch_geometric", "torch_sparse"))
