"""What the first release pickled still loads."""

import copy
import io
import pickle

import pytest
import torch
import torchmetrics

import lightning_gnn as lg
from lightning_gnn.training.known_labels import KnownLabels
from tests.helpers import datamodule, trainer
from tests.tasks.graphs import linked

RELEASED = {
    "build.dataset": "build_dataset",
    "build.plugins": "Partitioner Splitter",
    "datamodule": "GraphDataModule",
    "distributed.strategy": "CooperativeDDPStrategy",
    "errors": "InputError",
    "features.cache": "CachedStore",
    "features.column": "Column Scheme",
    "features.disk": "DiskStore",
    "features.frame": "Frame",
    "features.store": "FeatureStore",
    "graph.graph": "Graph",
    "graph.schema": "Schema",
    "inference.layerwise": "embed",
    "inference.scoring": "predict",
    "loading.batch": "Batch",
    "loading.placement": "Placement",
    "loading.stages": "Fetch",
    "nn.embedding": "NodeEmbedding",
    "nn.hetero": "HeteroConv",
    "nn.layers": "GATConv GCNConv GINConv SAGEConv",
    "nn.sparse": "SparseEmbedding",
    "nn.stack": "GNN",
    "sampling.block": "Block",
    "sampling.neighbor": "LaborSampler NeighborSampler",
    "sampling.sampler": "Sampler",
    "tasks.anchor": "AnchorTask",
    "tasks.edge": "EdgeTask",
    "tasks.graph": "GraphTask",
    "tasks.link": "LinkTask",
    "tasks.negatives": "GivenNegatives NegativeSampler RandomNegatives",
    "tasks.node": "NodeTask",
    "training.anchor": "AnchorPredictor",
    "training.labelled": "EdgePredictor GraphPredictor NodePredictor",
    "training.link": "LinkPredictor",
    "training.ranks": "RankMetrics",
    "training.speed": "SpeedMonitor",
}


def load_global(module, name):
    return pickle.loads(f"clightning_gnn.{module}\n{name}\n.".encode())


@pytest.mark.parametrize("module", RELEASED)
def test_exports_keep_their_modules(module):
    for name in RELEASED[module].split():
        export = getattr(lg.nn if module.startswith("nn.") else lg, name)
        assert load_global(module, name) is export
        assert export.__module__ == f"lightning_gnn.{module}"


def test_an_allow_list_covers_a_moved_class():
    file = io.BytesIO()
    torch.save(lg.Placement(features="disk"), file)
    assert b"lightning_gnn.loading.placement" in file.getvalue()
    with torch.serialization.safe_globals([lg.Placement]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).features == "disk"


def test_the_parts_of_a_pickled_graph_are_found():
    assert load_global("graph.lists", "Lists")._fields == ("indptr", "indices")
    assert isinstance(load_global("graph.part", "Whole"), type)


def test_a_ready_module_as_the_first_release_pickled_it_validates():
    data = datamodule(linked("homogeneous"), task=lg.EdgeTask(split={"val": 0.2}))
    model = lg.EdgePredictor(data.schema, hidden_size=4)
    old = copy.deepcopy(model)
    vars(old).pop("_numbers", None)
    del old.gnn.takes_repeated_inputs
    for scores in old.scores:
        del scores.count
        scores.count = torchmetrics.SumMetric()
    for known in [each for each in vars(old).values() if isinstance(each, KnownLabels)]:
        del known._sizes, known._runs
    loaded = pickle.loads(pickle.dumps(old))
    assert trainer().validate(loaded, data) == trainer().validate(model, data)
