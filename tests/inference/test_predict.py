from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import lightning_gnn as lg
from tests.helpers import datamodule, homogeneous, predictor, shop_spec, trainer
from tests.inference.reference import embeddings, rows
from tests.tasks.graphs import collection, linked, tensors


def test_nodes_have_their_own_ids_and_label_names(tmp_path):
    data = datamodule(shop_spec(tmp_path))
    found = rows(lg.predict(model := predictor(data), data, "out"), "id")
    results = trainer().predict(model, data)
    expected = {i: s for r in results for i, s in zip(r["ids"]["n"], r["scores"]["n"].tolist())}
    assert [row["id"] for row in found] == sorted(expected)
    for row in found:
        assert [row["score_cheap"], row["score_dear"]] == expected[row["id"]]
        assert row[f"score_{row['prediction']}"] >= 0.5


@pytest.mark.parametrize("kind", ["multilabel", "regression"])
def test_an_own_module_and_other_labels(kind):
    class First(torch.nn.Module):
        def forward(self, batch):
            return batch.x[: batch.batch_size, :2]

    y = torch.eye(200, 2, dtype=torch.int64) if kind == "multilabel" else torch.randn(200, 2)
    data = datamodule(graph := homogeneous(y=y))
    found = [row["prediction"] for row in rows(lg.predict(First(), data, "out"), "id")]
    x = graph.node_features()["x"][:, :2]
    assert found == (
        x.tolist() if kind == "regression" else [(r > 0.5).nonzero()[:, 0].tolist() for r in x]
    )


def test_an_overridden_step_and_hooks_run(tmp_path):
    class Own(lg.NodePredictor):
        def on_predict_start(self):
            self.answer = 1

        def predict_step(self, batch):
            return {"n": torch.full((batch.batch_size,), self.answer)}

    data = datamodule(shop_spec(tmp_path))
    found = rows(lg.predict(Own(data.schema), data, "out"), "id")
    assert {row["prediction"] for row in found} == {"dear"}


def test_without_labels_every_edge_is_predicted():
    arguments, target, *_ = tensors("heterogeneous")
    model = lg.EdgePredictor(lg.Graph.from_tensors(**arguments).schema, target=target)
    newer = lg.Graph.from_tensors(**arguments | {"edge_y": None})
    found = rows(lg.predict(model, datamodule(newer, task=lg.EdgeTask(target)), "out"), "row")
    assert [row["row"] for row in found] == list(range(110))


def test_edges_and_small_graphs():
    data = datamodule(graph := linked("heterogeneous"), task=lg.EdgeTask("buys", predict=[7, 3]))
    found = rows(lg.predict(lg.EdgePredictor(data.schema, target="buys"), data, "out"), "row")
    ends = (end.tolist() for end in graph.find_edges([3, 7], "buys"))
    assert [(r["row"], r["src"], r["dst"]) for r in found] == list(zip([3, 7], *ends))
    data = datamodule(collection(), task=lg.GraphTask())
    found = rows(lg.predict(lg.GraphPredictor(data.schema), data, "out"), "id")
    assert [row["id"] for row in found] == list(range(30))


@pytest.mark.parametrize("kind", ["Link", "Anchor"])
def test_given_pairs_are_scored_by_their_embeddings(tmp_path, kind):
    data = datamodule(shop_spec(tmp_path), [-1, -1], 2, task=getattr(lg, f"{kind}Task")())
    model, graph = getattr(lg, f"{kind}Predictor")(data.schema, hidden_size=4), data.graph
    src, dst = ["s1", "s0", "s1"], ["i7", "i9", "i7"]
    Path("pairs.csv").write_text("src,dst\n" + "".join(map("{},{}\n".format, src, dst)))
    found = rows(lg.predict(model, data, "out", pairs="pairs.csv"), "row")
    assert found == rows(lg.predict(model, data, "out", pairs=(src, dst)), "row")
    assert [(row["src"], row["dst"]) for row in found] == list(zip(src, dst))
    h = embeddings(lg.embed(model, data, "h"), graph)
    dots = (h["shop"][graph.internal_ids(src, "shop")] * h["n"][graph.internal_ids(dst, "n")]).sum(
        1
    )
    scores = torch.tensor([row["score"] for row in found])
    assert_close(scores, (dots.sigmoid() if kind == "Link" else dots).float())
    with pytest.raises(lg.InputError, match=r"dst: 1 id\(s\) are not nodes of type 'n'.*'s0'"):
        lg.predict(model, data, "out", pairs=(["s0"], ["s0"]))
