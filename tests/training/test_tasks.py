"""The ready modules of the edge-based tasks, and the metrics of ranks."""

import warnings

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_gnn as lg
from tests.helpers import datamodule, trainer
from tests.tasks.graphs import BUYS, linked

KINDS = {
    "edge": (lg.EdgeTask, lg.EdgePredictor),
    "link": (lg.LinkTask, lg.LinkPredictor),
    "anchor": (lg.AnchorTask, lg.AnchorPredictor),
}


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=5), min_size=1, max_size=6))
def test_ranks_equal_scipys_with_ties_averaged(rows):
    rows = [*rows, [1, 2]]
    scores = [row[0] for row in rows] + [score for row in rows for score in row[1:]]
    seed = [*range(len(rows))] + [i for i, row in enumerate(rows) for _ in row[1:]]
    labels = torch.arange(len(seed)) < len(rows)
    found = lg.RankMetrics([1, 2])(torch.tensor(scores), labels, torch.tensor(seed))
    ranks = np.array([scipy.stats.rankdata(-np.array(row))[0] for row in rows if len(row) > 1])
    expected = {
        "mrr": (1 / ranks).mean(),
        "hits@1": (ranks <= 1).mean(),
        "hits@2": (ranks <= 2).mean(),
    }
    assert {name: float(value) for name, value in found.items()} == pytest.approx(expected)


def test_a_diverged_model_ranks_last():
    scores = lg.RankMetrics()(torch.full((4,), torch.nan), torch.eye(4)[0], torch.zeros(4).long())
    assert scores["mrr"] == 0.25


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_scores_and_predicts_as_its_model(kind, precision):
    make_task, module = KINDS[kind]
    data = datamodule(linked("heterogeneous"), batch_size=64, task=make_task("buys", fold=(0, 3)))
    model, run = module(data.schema, target="buys", hidden_size=8), trainer(precision=precision)
    run.fit(model, data)
    run.save_checkpoint("model.ckpt")
    loaded = module.load_from_checkpoint("model.ckpt", weights_only=True)
    (scores,) = run.test(model, data, verbose=False)
    assert sorted(scores) == sorted(model.metric_names("test"))
    assert np.isfinite(list(scores.values())).all()
    assert run.test(loaded, data, verbose=False) == [scores]
    (out,) = run.predict(loaded, data)
    if kind == "anchor":
        assert (out["ids"].tolist(), out["embeddings"].shape) == (list(range(30)), (30, 8))
    else:
        assert len(out["scores"][BUYS]) == len(out["ids"][BUYS]) == data.num_seeds("test")
        assert data.graph.has_edges(out["src"][BUYS], out["dst"][BUYS], BUYS).all()


def test_candidates_are_embedded_too():
    data = datamodule(
        linked("heterogeneous"), batch_size=64, task=lg.AnchorTask("buys", predict="candidates")
    )
    (out,) = trainer().predict(lg.AnchorPredictor(data.schema, target="buys", hidden_size=8), data)
    assert (out["ids"].tolist(), out["embeddings"].shape) == (list(range(25)), (25, 8))


def test_without_negatives_there_is_no_score():
    data = datamodule(linked("homogeneous"), task=lg.LinkTask(eval_negatives=0))
    (scores,) = trainer().test(lg.LinkPredictor(data.schema, hidden_size=8), data, verbose=False)
    assert [name for name, value in scores.items() if not np.isnan(value)] == ["test/loss"]


def test_another_task_is_refused_and_another_split_warned_of():
    def data(task):
        return datamodule(linked("homogeneous"), task=task)

    model, run = lg.LinkPredictor(linked("homogeneous").schema, hidden_size=8), trainer(max_steps=1)
    with pytest.raises(lg.InputError, match="Use EdgePredictor"):
        trainer().fit(model, data(lg.EdgeTask()))
    run.fit(model, data(lg.LinkTask(fold=(0, 3))))
    run.save_checkpoint("model.ckpt")
    with pytest.warns(UserWarning, match="trained on other seeds"):
        trainer().test(model, data(lg.LinkTask(fold=(1, 3))), "model.ckpt", verbose=False)


def test_a_target_without_seeds_has_no_scores():
    task = lg.LinkTask(["buys", "similar"], test={"buys": [1, 2]})
    data = datamodule(linked("heterogeneous"), task=task)
    model = lg.LinkPredictor(data.schema, target=["buys", "similar"], hidden_size=8)
    (scores,) = trainer().test(model, data, verbose=False)
    assert {name.split("/")[1] for name in scores} == {"loss", "buys"}


def test_a_ready_module_says_once_that_it_ignores_edge_features():
    edges = {("n", f"r{i}", "n"): [[0], [1]] for i in range(7)}
    features = dict.fromkeys(edges, torch.ones(1, 2))
    graph = lg.Graph.from_tensors(edges, y={"n": [0, 1]}, edge_features=features)
    with pytest.warns(UserWarning, match="ignores the edge features of 'r0'.* and 2 more") as said:
        lg.NodePredictor(graph.schema)
    assert len(said) == 1
    rated = lg.Graph.from_tensors([[0], [1]], edge_y=[0.5], edge_features=torch.ones(1, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lg.EdgePredictor(rated.schema)  # whose head reads them


def test_edges_that_leave_a_split_get_one_warning_for_all_relations():
    edges = {("n", f"r{i}", "n"): [[0, 0, 1], [1, 1, 2]] for i in range(3)}
    train, test = dict.fromkeys(edges, (0, 2)), dict.fromkeys(edges, (1,))
    task = lg.LinkTask(list(edges), train=train, test=test)
    with pytest.warns(UserWarning, match="3 train edge.* of 'r0', 'r1', 'r2' join") as said:
        assert lg.GraphDataModule(lg.Graph.from_tensors(edges), task).num_seeds("train") == 3
    assert len(said) == 1
