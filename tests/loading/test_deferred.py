"""The outermost hop is deduplicated only if someone looks."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch.testing import assert_close

from lightning_gnn.kernels.cpu.backend import CpuKernels
from tests.helpers import (
    Recorder,
    batch_hash,
    datamodule,
    homogeneous,
    many_relations,
    predictor,
    trainer,
)

X = {name: torch.randn(count, 3) for name, count in zip("bacd", (40, 30, 3, 5))}


@pytest.fixture
def deduplications(monkeypatch):
    calls, extend = [], CpuKernels.extend
    monkeypatch.setattr(CpuKernels, "extend", lambda *args: calls.append(1) or extend(*args))
    return calls


def fit(graph, layer, *callbacks, **options):
    data = datamodule(graph, **options)
    model = predictor(data, layer)
    trainer(callbacks=list(callbacks), limit_val_batches=0).fit(model, data)
    return model.state_dict()


@pytest.mark.parametrize(
    ("graph", "layer", "is_spared"),
    [
        (homogeneous, "sage", True),
        (homogeneous, "gin", True),
        (lambda: many_relations(x=X), "sage", True),
        (homogeneous, "gcn", False),
        (many_relations, "sage", False),
    ],
)
def test_a_fit_is_the_same_with_half_the_deduplications(graph, layer, is_spared, deduplications):
    expected = fit(graph(), layer, node_features=["x"])
    before = len(deduplications)
    assert_close(fit(graph(), layer), expected, rtol=0, atol=0)
    assert len(deduplications) - before == (before // 2 if is_spared else before)


def test_whoever_looks_sees_distinct_nodes_and_may_edit_them():
    class Copies(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            assert batch.sampled_structure.deferred
            twin = pickle.loads(pickle.dumps(batch)) if index % 2 else copy.deepcopy(batch)
            assert batch_hash(twin) == batch_hash(batch)

    class Doubles(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch.x = 2 * batch.x

    found, expected = Recorder(), Recorder()
    weights = fit(homogeneous(), "sage", Copies(), found, Doubles())
    assert_close(weights, fit(homogeneous(), "sage", expected, Doubles(), node_features=["x"]))
    assert found.batches == expected.batches
