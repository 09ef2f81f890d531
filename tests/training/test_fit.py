import pytest
import torch
import torch.nn.functional as F
from scipy.stats import mannwhitneyu

import lightning_gnn as lg
from lightning_gnn.builder.demo import demo_graph
from tests.helpers import (
    GRAPHS,
    Recorder,
    datamodule,
    heterogeneous,
    homogeneous,
    loader_threads,
    predictor,
    shop_spec,
    trainer,
    typed,
)

PRECISIONS = {
    "32-true": torch.float32,
    "bf16-mixed": torch.float32,
    "bf16-true": torch.bfloat16,
    "64-true": torch.float64,
}


@pytest.mark.parametrize("layer", ["sage", "gcn", "gat", "gin"])
@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_precisions(layer, kind, precision):
    class Check(Recorder):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            assert {x.dtype for x in typed(batch.x, "_").values()} == {PRECISIONS[precision]}
            assert {y.dtype for y in typed(batch.y, "_").values()} == {torch.int64}

        def on_train_batch_start(self, *_):
            pass

    data = datamodule(GRAPHS[kind](), batch_size=30)
    run = trainer(precision=precision, callbacks=Check())
    run.fit(predictor(data, layer), data)
    assert run.callback_metrics["val/loss"].isfinite()
    assert not loader_threads()


def test_only_floating_features_follow_the_precision():
    class Check(lg.NodePredictor):
        def training_step(self, batch, index):
            assert (batch.y.dtype, batch.features["code"].dtype) == (torch.float32, torch.int32)
            assert batch.blocks[0].edge_features["x"].dtype == torch.bfloat16
            return super().training_step(batch, index)

    data = datamodule(homogeneous(y=torch.randn(200), features={"code": torch.arange(200).int()}))
    trainer(precision="bf16-true").fit(Check(data.schema), data)


@pytest.mark.parametrize(("fanouts", "low", "high"), [([8], 0.9, 1), ([], 0.2, 0.3)])
def test_the_demo_graph_needs_neighbours(fanouts, low, high):
    data = datamodule(demo_graph(4000), fanouts, 128)
    model, run = predictor(data, hidden_size=32, lr=0.01), trainer(max_epochs=4)
    run.fit(model, data)
    assert low < run.test(model, data, verbose=False)[0]["test/accuracy"] < high


LABELS = {
    "binary": lambda: torch.randint(2, (200,)),
    "class": lambda: torch.randint(4, (200,)),
    "multilabel": lambda: torch.randint(2, (200, 3)),
    "regression": lambda: torch.randn(200),
    "targets": lambda: torch.randn(200, 2),
}


@pytest.mark.parametrize("kind", LABELS)
def test_scores_equal_their_definitions_at_any_batch_size(kind):
    graph = homogeneous(y=LABELS[kind]())
    whole = datamodule(graph, batch_size=1000)
    model = predictor(whole)
    trainer().fit(model, whole)
    batch = next(iter(whole.test_dataloader()))
    out, y = model(batch).detach(), batch.y
    if kind in ("binary", "class"):
        expected = {
            "loss": F.cross_entropy(out, y),
            "accuracy": (out.argmax(1) == y).float().mean(),
        }
        out = out.softmax(1)[:, 1]
    elif kind == "multilabel":
        loss = F.binary_cross_entropy_with_logits(out, y)
        expected = {"loss": loss, "accuracy": ((out > 0) == y).float().mean()}
    else:
        error = out - y.reshape(out.shape)
        expected = {"loss": error.square().mean(), "mae": error.abs().mean()}
        expected["rmse"] = expected["loss"].sqrt()
    if kind in ("binary", "multilabel"):
        positive, negative = out[y == 1], out[y == 0]
        expected["auroc"] = (
            mannwhitneyu(positive, negative).statistic / len(positive) / len(negative)
        )
    for batch_size in (7, 1000):
        (scores,) = trainer().test(model, datamodule(graph, batch_size=batch_size), verbose=False)
        for name, value in expected.items():
            assert scores[f"test/{name}"] == pytest.approx(float(value), abs=1e-5)


@pytest.mark.filterwarnings("error:.*batch_size.*")
def test_log_infers_the_number_of_seeds():
    class Mean(lg.NodePredictor):
        def test_step(self, batch, _):
            self.log("mean", batch.mean(batch.seeds.float()))

    data = datamodule(homogeneous())
    (scores,) = trainer().test(Mean(data.schema), data, verbose=False)
    assert scores["mean"] == pytest.approx(data.graph.split("test").float().mean().item())


def test_several_targets():
    y = {"paper": torch.randint(3, (90,)), "author": torch.randn(50)}
    graph = heterogeneous(y=y, val={"paper": [1, 2], "author": [3]})
    data = datamodule(graph, task=lg.NodeTask(["paper", "author"]))
    model, run = predictor(data), trainer()
    run.fit(model, data)
    assert set(run.callback_metrics) == {"train/loss", *model.metric_names("val")}
    assert "val/author/mae" in run.callback_metrics


def test_predictions_carry_the_users_ids(tmp_path):
    data = datamodule(shop_spec(tmp_path), partitions=3)
    results = trainer().predict(predictor(data), data)
    assert sorted(i for r in results for i in r["ids"]["n"]) == sorted(f"i{i}" for i in range(40))
    torch.testing.assert_close(
        torch.cat([r["scores"]["n"] for r in results]).sum(1), torch.ones(40)
    )


@pytest.mark.parametrize("reload", [0, 1])
def test_a_trainer_reshuffles_like_a_plain_loop(reload):
    recorder, data = Recorder(), datamodule(homogeneous())
    options = {
        "max_epochs": 3,
        "reload_dataloaders_every_n_epochs": reload,
        "val_check_interval": 2,
    }
    trainer(callbacks=recorder, **options).fit(predictor(data), data)
    loader = datamodule(homogeneous()).train_dataloader()
    assert recorder.seeds == [batch.seeds.tolist() for _ in range(3) for batch in loader]


def test_training_without_validation_and_with_constant_inputs():
    data = datamodule(homogeneous(val=0, x=None))
    model = predictor(data, "gin", featureless="constant")
    run = trainer()
    run.fit(model, data)
    assert run.global_step == 7
    assert not any(isinstance(module, lg.nn.NodeEmbedding) for module in model.modules())


def test_a_failing_model_leaves_no_thread():
    class Failing(lg.NodePredictor):
        def training_step(self, *_):
            raise ZeroDivisionError

    data = datamodule(homogeneous())
    with pytest.raises(ZeroDivisionError):
        trainer().fit(Failing(data.schema), data)
    assert not loader_threads()
