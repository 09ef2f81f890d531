import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lightning_gnn as lg
from lightning_gnn.training import retrieval
from tests.helpers import datamodule, random_edges, simple_spec, trainer, typed, write_spec
from tests.tasks.graphs import BOUGHT, BUYS, EDGE, carried, labelled_pairs, linked, tensors

SPLITS = ("train", "val", "test")
WIDE = {"val": 0.25, "test": 0.25}
E = ("n", "e", "n")


def with_tables():
    """Half of the positives are also edges."""
    g = torch.Generator().manual_seed(1)
    buys = tensors("heterogeneous")[0]["edge_index"][BUYS]
    positives = torch.cat([buys[:, :40], random_edges(30, 25, 40, g)], 1)
    negatives = random_edges(30, 25, 40, g)
    graph = linked("heterogeneous", positives={BUYS: positives}, negatives={BUYS: negatives})
    return graph, *({tuple(p) for p in pairs.T.tolist()} for pairs in (positives, negatives))


def batches(graph, task, fanouts=(-1, -1), batch_size=6):
    data = datamodule(graph, fanouts, batch_size, task=task)
    return {split: list(getattr(data, f"{split}_dataloader")()) for split in SPLITS}


def test_label_tables_give_the_pairs_and_never_a_message():
    graph, positives, negatives = with_tables()
    each = batches(graph, lg.AnchorTask(split=WIDE))
    found = {split: labelled_pairs(v, BUYS, 1) for split, v in each.items()}
    assert sorted(pair for pairs in found.values() for pair in pairs) == sorted(positives)
    for batch in (batch for v in each.values() for batch in v):
        anchors = batch.seeds["user"].tolist()
        assert set(labelled_pairs([batch], BUYS, 0)) == {
            p for p in negatives - positives if p[0] in anchors
        }
        edges = {*carried(batch, BUYS), *((b, a) for a, b in carried(batch, BOUGHT))}
        assert not edges & {*labelled_pairs([batch], BUYS, 1), *found["val"], *found["test"]}


@pytest.mark.parametrize("in_batch", [True, False])
@pytest.mark.parametrize("remove", [True, False])
def test_which_candidates_are_negatives(in_batch, remove):
    graph, positives, _ = with_tables()
    options = {"in_batch_negatives": in_batch, "remove_accidental_hits": remove}
    task = lg.AnchorTask(train=range(30), max_positives=2, random_negatives=0, **options)
    known = positives | set(zip(*(e.tolist() for e in graph.find_edges(range(110), BUYS))))
    with pytest.warns(UserWarning, match="have no positive"):
        loader = datamodule(graph, task=task).train_dataloader()
    for batch in loader:
        drawn, hard = (set(labelled_pairs([batch], BUYS, y)) for y in (1, 0))
        anchors, columns = batch.seeds["user"], batch.output_ids["item"][batch.candidates.rows]
        assert batch.output_ids["user"][batch.candidates.anchors].equal(anchors)
        assert len(drawn) == sum(min(2, sum(p[0] == a for p in positives)) for a in anchors)
        shared = {(a, b) for a in anchors.tolist() for _, b in drawn | hard if in_batch}
        i, j = batch.candidates.negative.nonzero().T
        expected = (shared - known if remove else shared) | hard
        assert set(zip(anchors[i].tolist(), columns[j].tolist())) == expected


@pytest.mark.parametrize(("kind", "relation"), [("homogeneous", EDGE), ("heterogeneous", BUYS)])
def test_a_fraction_of_the_edges_becomes_labels(kind, relation):
    graph = linked(kind)
    each = batches(graph, lg.AnchorTask(relation, fraction=0.5, split=WIDE))
    key = frozenset if kind == "homogeneous" else tuple
    labels = [set(map(key, labelled_pairs(v, relation, 1))) for v in each.values()]
    assert sum(map(len, labels)) == len(everything := set.union(*labels))
    edges = {key(e) for v in each.values() for batch in v for e in carried(batch, relation)}
    assert not edges & everything
    assert 0.35 < len(everything) / (len(edges) + len(everything)) < 0.65


def tables(folder, positives=None, **options):
    rng = np.random.default_rng(0)
    rows = ["".join(f"v{a},v{b}\n" for a, b in rng.integers(50, size=(n, 2))) for n in (200, 60)]
    spec = simple_spec(edge={"positives": positives or {"files": "likes.csv", "src": "who"}})
    spec["nodes"]["n"] = {"files": "nodes.csv", "id": "id"}
    nodes = "id\n" + "".join(f"v{i}\n" for i in range(50))
    files = {"edges_csv": "a,b\n" + rows[0], "likes_csv": "who,b\n" + rows[1], "nodes_csv": nodes}
    path = write_spec(folder, spec, **files, strays_csv="a,b\nv1,nobody\n")
    return lg.build_dataset(path, **options), {tuple(r.split(",")) for r in rows[1].split()}


def test_stored_tables_split_alike_whatever_the_partitions(tmp_path):
    def by_split(partitions):
        graph, expected = tables(tmp_path, partitions=partitions)
        assert graph.schema.is_homogeneous
        pairs = [
            {tuple(graph.original_ids(pair)) for pair in labelled_pairs(v, E, 1)}
            for v in batches(graph, lg.AnchorTask(split={"val": 5, "test": 7})).values()
        ]
        assert set.union(*pairs) <= expected and len(set.union(*pairs)) >= len(expected) - 2
        return pairs

    assert (found := by_split(1)) == by_split(4)
    assert [len({a for a, _ in pairs}) for pairs in found[1:]] == [5, 7]


@pytest.mark.parametrize(
    ("positives", "message"),
    [
        ({"files": "strays.csv"}, r"positives: column 'b' has 1 row\(s\) with an unknown endpoint"),
        ({"files": "likes.csv"}, "'a'"),
        ({"files": "likes.csv", "label": "b"}, "unknown key 'label'"),
        ({"files": "likes.csv", "src": {"type": "m", "column": "who"}}, "'m' is unknown"),
    ],
)
def test_a_bad_label_table_is_named(tmp_path, positives, message):
    with pytest.raises(lg.InputError, match=message):
        tables(tmp_path, positives)


def test_tables_and_a_fraction_exclude_each_other():
    with pytest.raises(lg.InputError, match="one or the other"):
        datamodule(with_tables()[0], task=lg.AnchorTask(fraction=0.2))


def model_for(data):
    torch.manual_seed(0)
    target = data.task.targets(data.graph)
    return lg.AnchorPredictor(data.schema, target=target, hidden_size=8, ks=[1, 5]).double()


def test_the_loss_is_a_sampled_softmax():
    data = datamodule(with_tables()[0], task=lg.AnchorTask(random_negatives=5))
    model, batch = model_for(data), next(iter(data.train_dataloader()))
    h, (anchors, rows, negative), by_anchor = model(batch), batch.candidates, []
    for i, anchor in enumerate(h["user"][anchors]):
        own = batch.pairs[BUYS][1][(batch.pair_seed[BUYS] == i) & (batch.pair_labels[BUYS] == 1)]
        logits = torch.stack(
            [h["item"][[p, *rows[negative[i]].tolist()]] @ anchor for p in own.tolist()]
        )
        by_anchor.append(F.cross_entropy(logits / 0.07, torch.zeros(len(own)).long()))
    torch.testing.assert_close(model._loss(batch, False), torch.stack(by_anchor).mean())


@pytest.mark.parametrize(("kind", "relation"), [("homogeneous", EDGE), ("heterogeneous", BUYS)])
def test_ranking_equals_a_sort_of_all_candidates(monkeypatch, kind, relation):
    monkeypatch.setattr(retrieval, "MAX_ANCHORS", 4)
    monkeypatch.setattr(retrieval, "TILE", 10)
    graph, task = linked(kind), lg.AnchorTask(relation, fraction=0.5, split=WIDE)
    data = datamodule(graph, [-1, -1], 3, task=task)
    (scores,) = trainer(precision="64-true").test(model := model_for(data), data, verbose=False)

    (whole,) = batches(graph, task, batch_size=99)["test"]  # 512 random negatives cover all nodes
    h, ids = typed(model(whole), relation), typed(whole.output_ids, relation)
    assert len(ids[relation[2]]) == graph.num_nodes(relation[2])
    pairs, edges, expected = labelled_pairs([whole], relation, 1), carried(whole, relation), []
    for anchor in {a for a, _ in pairs}:
        fit = h[relation[2]] @ h[relation[0]][ids[relation[0]] == anchor][0]
        order = ids[relation[2]][fit.argsort(descending=True)].tolist()
        order = [b for b in order if (anchor, b) not in edges]
        order = [b for b in order if kind != "homogeneous" or b != anchor or (b, b) in pairs]
        hits = [(anchor, b) in pairs for b in order]
        gains = [1 / math.log2(2 + i) for i in range(5)]
        ndcg = np.dot(hits[:5], gains) / sum(gains[: sum(hits)])
        expected.append([sum(hits[:5]) / sum(hits), ndcg, 1 / (1 + hits.index(True))])
    found = [scores[f"test/{name}"] for name in ("recall@5", "ndcg@5", "mrr")]
    assert found == pytest.approx(np.mean(expected, 0).tolist())
