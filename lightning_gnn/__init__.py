"""Fast minibatch training of graph neural networks under PyTorch Lightning."""

from lightning_gnn import nn
from lightning_gnn.build.dataset import build_dataset
from lightning_gnn.datamodule import GraphDataModule
from lightning_gnn.distributed.strategy import CooperativeDDPStrategy
from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Schema
from lightning_gnn.loading.batch import Batch
from lightning_gnn.loading.placement import Placement
from lightning_gnn.sampling.block import Block
from lightning_gnn.sampling.sampler import NeighborSampler
from lightning_gnn.tasks.node import NodeTask
from lightning_gnn.training.node import NodePredictor

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Block",
    "CooperativeDDPStrategy",
    "Graph",
    "GraphDataModule",
    "InputError",
    "NeighborSampler",
    "NodePredictor",
    "NodeTask",
    "Placement",
    "Schema",
    "build_dataset",
    "nn",
]
