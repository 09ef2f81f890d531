import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

import lightning_gnn as lg
from lightning_gnn.training import score_sketch
from lightning_gnn.training.curves import CurveMetrics
from tests.helpers import datamodule, homogeneous, predictor, trainer


def reference(scores, y):
    scores, y = F.softsign(scores.double()) / 2 + 0.5, y.long()
    return [float(f(scores, y)) for f in (binary_auroc, binary_average_precision)]


@given(st.lists(st.tuples(st.integers(-4, 4), st.booleans()), max_size=40), st.integers(1, 9))
def test_curves_equal_torchmetrics_with_ties(pairs, batch_size):
    scores, y = torch.tensor([*pairs, (0, True), (1, False)]).float().T
    metric = CurveMetrics()
    for part in zip(scores.split(batch_size), y.split(batch_size)):
        metric.update(*part)
    assert [float(v) for v in metric.compute().values()] == pytest.approx(reference(scores, y))


@pytest.mark.parametrize("order", ["random", "sorted"])
@pytest.mark.parametrize("spread", [1.0, 1e-5])
def test_many_scores_take_little_memory_and_keep_their_figures(order, spread, monkeypatch):
    monkeypatch.setattr(score_sketch, "EXACT", 1 << 14)
    y = (torch.rand(600_000) < 0.1).float()
    scores = 0.5 + spread * (torch.randn(len(y)) + 2 * y)
    if order == "sorted":
        scores, places = scores.sort()
        y = y[places]
    curves, ranks = CurveMetrics(), lg.RankMetrics([100])
    for part in zip(scores.split(5000), y.split(5000)):
        curves.update(*part)
        ranks(*part, None, pooled=True)
    assert all(sum(map(len, each.sketch_scores)) < len(y) / 4 for each in (curves, ranks))
    values = [float(value) for value in curves.compute().values()]
    assert values == pytest.approx(reference(scores, y), abs=1e-4)
    hits = (scores[y > 0] > scores[y == 0].topk(100).values[-1]).double().mean()
    assert float(ranks.compute()["hits@100"]) == pytest.approx(float(hits), abs=1e-4)


@pytest.mark.parametrize("kind", ["multilabel", "regression"])
def test_a_blank_label_is_masked_alone(kind):
    y = torch.randn(200, 4)
    y = (y > 0).float() if kind == "multilabel" else y
    y[torch.rand(200, 4) < 0.4] = torch.nan
    y[:, 3] = torch.nan  # a label that was never measured
    with pytest.warns(UserWarning, match="have no label"):
        data = datamodule(
            homogeneous(y=y), task=lg.NodeTask(train=range(100), test=range(100, 200))
        )
        assert data.num_seeds("train") == (~y[:100].isnan()).any(1).sum()
        model = predictor(data)
        trainer().fit(model, data)
        (scores,) = trainer().test(model, data, verbose=False)
    assert all(weight.isfinite().all() for weight in model.parameters())

    batches = list(data.test_dataloader())
    logits = torch.cat([model.eval()(batch) for batch in batches]).detach()
    y = torch.cat([batch.y for batch in batches])
    known = ~y.isnan()
    loss = F.binary_cross_entropy_with_logits if kind == "multilabel" else F.mse_loss
    expected = {"loss": torch.stack([loss(a[k], b[k]) for a, b, k in zip(logits, y, known)]).mean()}
    columns = [(logits[known[:, i], i], y[known[:, i], i]) for i in range(3)]
    if kind == "multilabel":
        means = torch.tensor([reference(*column) for column in columns]).mean(0)
        expected["macro_auroc"], expected["macro_average_precision"] = means
        expected["auroc"], expected["average_precision"] = reference(logits[known], y[known])
        expected["accuracy"] = ((logits > 0) == y)[known].float().mean()
    else:
        expected["macro_rmse"] = torch.stack([loss(*column).sqrt() for column in columns]).mean()
        expected["mae"] = (logits - y)[known].abs().mean()
    for name, value in expected.items():
        assert_close(scores[f"test/{name}"], float(value), rtol=1e-5, atol=1e-5)
