"""Edge splits, negatives, and that nothing leaks."""

import pickle
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch

import lightning_gnn as lg
from tests.gpu import checks
from tests.helpers import datamodule, random_edges, simple_spec, trainer, typed, write_spec
from tests.tasks import test_matrix
from tests.tasks.graphs import (
    BOUGHT,
    BUYS,
    EDGE,
    SIMILAR,
    VIEWS,
    carried,
    labelled_pairs,
    linked,
    pairs_of,
    tensors,
)

E = ("n", "e", "n")
SPLITS = ("train", "val", "test")


def loaders(graph, task, fanouts=(-1,), batch_size=16, **options):
    data = datamodule(graph, fanouts, batch_size, task=task, **options)
    return {split: getattr(data, f"{split}_dataloader")() for split in SPLITS}


def table(folder, count=400, edge=None, **options):
    """Distinct unordered pairs of 60 nodes, with the time and a label that repeats the row."""
    pairs = np.random.default_rng(0).permutation([(a, b) for a in range(60) for b in range(a)])
    rows = "".join(f"v{a},v{b},{t},{t}.5\n" for t, (a, b) in enumerate(pairs[:count]))
    spec = simple_spec(edge={"time": "t", "label": "y", **(edge or {})})
    spec["nodes"]["n"] = {}
    return lg.build_dataset(write_spec(folder, spec, edges_csv="a,b,t,y\n" + rows), **options)


def rows_by_split(graph, task):
    return {
        split: sorted(
            row
            for batch in loader
            for row in graph.original_edge_ids(typed(batch.seeds, [E])[E], E).tolist()
        )
        for split, loader in loaders(graph, task).items()
    }


def unordered(pairs):
    return {frozenset(pair) for pair in pairs}


@pytest.mark.parametrize("edge", [{"undirected": True}, {"reverse": "back"}])
@pytest.mark.parametrize("make", [lg.LinkTask, lg.EdgeTask])
def test_the_default_split_is_the_builders_and_takes_each_row_once(tmp_path, make, edge):
    found = rows_by_split(table(tmp_path / "a", edge=edge, partitions=3), make())
    built = table(tmp_path / "b", edge={**edge, "split": {"val": 0.05, "test": 0.1}})
    assert found == rows_by_split(built, make())
    assert sorted(row for rows in found.values() for row in rows) == list(range(400))
    assert 10 < len(found["val"]) < len(found["test"]) < 60


@pytest.mark.parametrize("edge", [{"undirected": True}, {}])
def test_splits_by_time_count_and_fold(tmp_path, edge):
    graph = table(tmp_path, edge=edge)
    rows = rows_by_split(graph, lg.EdgeTask(split={"val": 0.1, "test": 30, "by": "time"}))
    assert (rows["val"], rows["test"]) == (list(range(330, 370)), list(range(370, 400)))
    rows = rows_by_split(graph, lg.LinkTask(split={"val": 7, "test": 9}))
    assert [len(each) for each in rows.values()] == [384, 7, 9]
    folds = [rows_by_split(graph, lg.LinkTask(fold=(i, 4))) for i in range(4)]
    assert sorted(row for fold in folds for row in fold["test"]) == list(range(400))
    assert [fold["val"] for fold in folds] == [fold["test"] for fold in folds[1:] + folds[:1]]


def test_node_folds_are_even_in_every_class():
    graph = lg.Graph.from_tensors(torch.zeros(2, 1).long(), y=torch.arange(60) % 4 - 1)
    tests = [next(iter(loaders(graph, lg.NodeTask(fold=[i, 5]))["test"])) for i in range(5)]
    assert all(batch.y.bincount().tolist() == [3, 3, 3] for batch in tests)
    assert len(torch.cat([batch.seeds for batch in tests]).unique()) == 45


def test_hiding_removes_targets_that_are_there_without_it():
    for hide, there in (("none", True), ("pair", False)):
        for batch in loaders(linked("heterogeneous"), lg.LinkTask("buys", hide=hide))["train"]:
            for a, b in labelled_pairs([batch], BUYS, 1):
                assert ((a, b) in carried(batch, BUYS)) == there
                assert ((b, a) in carried(batch, BOUGHT)) == there


def test_only_the_task_holds_edges_out(tmp_path):
    graph = table(tmp_path, edge={"reverse": "back", "split": {"val": 0.2, "test": 0.2}})
    back = ("n", "back", "n")

    def carriers(task, split):
        batch = next(
            iter(getattr(datamodule(graph, [-1], 999, task=task), f"{split}_dataloader")())
        )
        assert unordered(carried(batch, E)) == unordered(carried(batch, back))
        return unordered(carried(batch, E))

    options = {"eval_negatives": 60}  # which makes every node an output
    pairs = {
        s: unordered(labelled_pairs(v, E, 1)) for s, v in loaders(graph, lg.LinkTask()).items()
    }
    assert len(carriers(lg.NodeTask(), "predict")) == 400
    assert carriers(lg.LinkTask(**options), "test") == pairs["train"]
    late = lg.LinkTask(val_edges_at_test=True, **options)
    assert carriers(late, "val") == pairs["train"]
    assert carriers(late, "test") == pairs["train"] | pairs["val"]


@pytest.mark.parametrize("negatives", [3, lg.RandomNegatives(9, by="degree", shared=True)])
def test_held_out_edges_change_no_training_batch(negatives):
    def batches(seed):
        g = torch.Generator().manual_seed(seed)
        # Training pairs have an even sum, and held-out ones an odd sum.
        held = random_edges(40, 40, 300 * seed, g)
        held = held[:, held.sum(0) % 2 == 1]
        train = random_edges(40, 40, 400, g.manual_seed(0))
        train = train[:, train.sum(0) % 2 == 0]
        graph = lg.Graph.from_tensors(torch.cat([train, held], 1), num_nodes=40)
        val, test = torch.arange(train.shape[1], graph.num_edges()).chunk(2)
        loader = loaders(graph, lg.LinkTask(val=val, test=test, negatives=negatives), [3, 2])[
            "train"
        ]
        return [
            [b.pairs, b.output_ids, [[k.edge_ids, *k.adjacency.degrees()] for k in b.blocks]]
            for b in loader
        ]

    torch.testing.assert_close(batches(1), batches(2))


def test_a_pair_is_in_one_split_whatever_the_user_lists():
    graph = linked("homogeneous")
    with pytest.warns(UserWarning, match="join the same two nodes as an edge of a later split"):
        each = loaders(graph, lg.LinkTask(train=range(40, 152), val=range(20), test=range(15, 40)))
    positives = [unordered(labelled_pairs(loader, EDGE, 1)) for loader in each.values()]
    assert sum(map(len, positives)) == len(set.union(*positives))
    assert not unordered(e for b in each["train"] for e in carried(b, EDGE)) & positives[1]


def test_evaluation_negatives_are_fixed_and_not_shared_by_the_splits():
    graph, task = linked("homogeneous"), lg.LinkTask(split={"val": 0.3, "test": 0.3})
    each, other = loaders(graph, task), loaders(graph, task, batch_size=5)
    val, test = (labelled_pairs(each[split], EDGE, 0) for split in ("val", "test"))
    assert val == labelled_pairs(each["val"], EDGE, 0) == labelled_pairs(other["val"], EDGE, 0)
    assert not unordered(val) & unordered(test)
    assert labelled_pairs(each["train"], EDGE, 0) != labelled_pairs(each["train"], EDGE, 0)


def test_negative_pairs_have_uniform_sources_and_are_no_edges():
    graph = lg.Graph.from_tensors([[0] * 9, range(1, 10)], num_nodes=20)
    task = lg.LinkTask(negatives=lg.RandomNegatives(300, by="pairs"), train=range(9))
    src, dst = np.array(labelled_pairs(datamodule(graph, task=task).train_dataloader(), EDGE, 0)).T
    assert len(src) == 2700 and not graph.has_edges(src, dst).any() and (src != dst).all()
    assert np.bincount(src) == pytest.approx(np.full(20, 135), rel=0.3)


@pytest.mark.parametrize("by", ["uniform", "degree"])
def test_negatives_have_the_stated_frequencies(by):
    degrees = np.array([1, 0, 16, 81, 3, 5])
    dst = np.repeat(np.arange(6), degrees)
    src = np.where(dst == 0, 0, 1 + np.arange(len(dst)))
    graph = lg.Graph.from_tensors({BUYS: np.stack([src, dst])})
    task = lg.LinkTask(train=[0] * 20, negatives=lg.RandomNegatives(400, by=by))
    counts = Counter(
        b for _, b in labelled_pairs(datamodule(graph, [], task=task).train_dataloader(), BUYS, 0)
    )
    weights = degrees**0.75 if by == "degree" else np.ones(6)
    free = [node for node in range(1, 6) if weights[node]]
    assert sorted(counts) == free
    expected = 8000 * weights[free] / weights[free].sum()
    assert scipy.stats.chisquare([counts[node] for node in free], expected).pvalue > 0.001


def test_a_node_linked_to_everything_gets_no_negative():
    items = torch.arange(500)
    pairs = torch.stack([torch.arange(1000) // 500, items.repeat(2)])[:, :-1]
    data = datamodule(
        lg.Graph.from_tensors({BUYS: pairs}), [2], task=lg.LinkTask(train=[0, 500], negatives=3)
    )
    assert labelled_pairs(data.train_dataloader(), BUYS, 0) == [(1, 499)] * 3
    run = trainer(limit_val_batches=0)
    run.fit(lg.LinkPredictor(data.schema, hidden_size=4, num_layers=1), data)
    assert run.callback_metrics["train/loss"].isfinite()


def test_shared_negatives_are_one_set_less_the_positives():
    graph, task = (
        linked("heterogeneous"),
        lg.LinkTask("buys", negatives=lg.RandomNegatives(6, shared=True)),
    )
    each = loaders(graph, task)
    known = set(labelled_pairs(each["train"], BUYS, 1))
    for batch in each["train"]:
        negatives = labelled_pairs([batch], BUYS, 0)
        pool, users = {b for _, b in negatives}, {a for a, _ in labelled_pairs([batch], BUYS, 1)}
        assert 1 < len(pool) <= 6
        assert set(negatives) == {(a, b) for a in users for b in pool} - known


class NextIds(lg.NegativeSampler):
    def sample(self, positives):
        return (positives.dst[:, None] + torch.tensor([0, 1])) % positives.graph.num_nodes("item")


def test_the_users_own_negatives():
    graph, given = linked("heterogeneous"), lg.GivenNegatives(val=[[3, 4], [5, -1]], test=[7])
    task = lg.LinkTask("buys", val=[9, 2], test=[1], negatives=NextIds(), eval_negatives=given)
    each, ends = loaders(graph, task), tensors("heterogeneous")[0]["edge_index"][BUYS].T.tolist()
    assert labelled_pairs(each["val"], BUYS, 0) == [
        (ends[9][0], 3),
        (ends[9][0], 4),
        (ends[2][0], 5),
    ]
    assert labelled_pairs(each["test"], BUYS, 0) == [(ends[1][0], 7)]
    known = set(labelled_pairs(each["train"], BUYS, 1))
    assert (
        set(labelled_pairs(each["train"], BUYS, 0)) == {(a, (b + 1) % 25) for a, b in known} - known
    )


def test_no_split_shares_a_negative_of_the_table():
    table = torch.cartesian_prod(torch.arange(30), torch.arange(25)).T
    given = dict.fromkeys(("negatives", "eval_negatives"), lg.GivenNegatives())
    each = loaders(
        linked("heterogeneous", negatives={BUYS: table}), lg.LinkTask("buys", fold=(0, 3), **given)
    )
    negatives = [set(labelled_pairs(loader, BUYS, 0)) for loader in each.values()]
    assert all(negatives) and sum(map(len, negatives)) == len(set.union(*negatives))


def test_a_reverse_relation_need_not_be_exact():
    buys = tensors("heterogeneous")[0]["edge_index"][BUYS]
    graph = lg.Graph.from_tensors({BUYS: buys, BOUGHT: buys.flip(0)[:, 9:]})
    for batch in (
        batch for loader in loaders(graph, lg.LinkTask("buys")).values() for batch in loader
    ):
        assert not {(b, a) for a, b in labelled_pairs([batch], BUYS, 1)} & set(
            carried(batch, BOUGHT)
        )


def test_no_labelled_edge_is_in_two_splits_or_in_its_own_prediction(tmp_path):
    graph = table(tmp_path, edge={"split": {"val": 0.1, "test": 0.1}})
    data = datamodule(graph, [-1], 999, task=lg.EdgeTask(test=range(100), predict=range(200, 300)))
    with pytest.warns(UserWarning, match="are test edges too"):
        (train,) = data.train_dataloader()
    (predict,) = data.predict_dataloader()
    assert train.seeds.min() >= 100
    assert not torch.isin(predict.blocks[0].edge_ids, predict.seeds).any()


def test_unlabelled_edges_are_predicted():
    graph = lg.Graph.from_tensors(random_edges(9, 9, 6, None), edge_y=[0, -1, 1, 0, -1, 1])
    (batch,) = datamodule(graph, task=lg.EdgeTask(test=[3])).predict_dataloader()
    assert sorted(batch.seeds.tolist()) == [1, 3, 4]


def test_negatives_from_a_table():
    graph = linked("heterogeneous", negatives={BUYS: [[0, 0, 1], [5, 6, 7]]})
    loader = loaders(graph, lg.LinkTask("buys", negatives=lg.GivenNegatives()))["train"]
    assert set(labelled_pairs(loader, BUYS, 0)) == {(0, 5), (0, 6), (1, 7)}


@pytest.mark.parametrize("make", [lg.LinkTask, lg.EdgeTask])
def test_several_relations_share_a_batch(make):
    graph, targets = linked("heterogeneous"), [BUYS, SIMILAR, VIEWS]
    each = loaders(graph, make([r[1] for r in targets]), batch_size=64)
    assert all(len(ids) for ids in next(iter(each["train"])).seeds.values())
    for relation in targets:
        batches = [batch for loader in each.values() for batch in loader]
        ids = torch.cat([batch.seeds[relation] for batch in batches])
        assert sorted(ids.tolist()) == list(range(graph.num_edges(relation)))
        found = [p[:2] for b in batches for p in pairs_of(b, relation)[: len(b.seeds[relation])]]
        assert found == list(zip(*(end.tolist() for end in graph.find_edges(ids, relation))))


def test_pyg_gets_the_pairs():
    batch = next(iter(loaders(linked("heterogeneous"), lg.LinkTask("buys"))["train"]))
    data = batch.to_pyg()
    src, dst = data[BUYS].edge_label_index
    found = (data["user"].n_id[src], data["item"].n_id[dst], data[BUYS].edge_label)
    assert list(zip(*(part.tolist() for part in found))) == [p[:3] for p in pairs_of(batch, BUYS)]


def test_a_pickled_datamodule_is_small_and_gives_the_same_batches(tmp_path):
    data = datamodule(table(tmp_path), task=lg.LinkTask())
    expected = labelled_pairs(data.val_dataloader(), E, 0)
    assert len(saved := pickle.dumps(data)) < 5000
    assert labelled_pairs(pickle.loads(saved).val_dataloader(), E, 0) == expected


def test_a_random_graph_teaches_nothing_unless_it_leaks():
    g = torch.Generator().manual_seed(0)
    half = random_edges(5000, 5000, 10_000, g)
    graph = lg.Graph.from_tensors(
        torch.cat([half, half.flip(0)], 1), x=torch.randn(5000, 32, generator=g)
    )

    def auroc(**options):
        task = lg.LinkTask(split={"test": 0.3}, eval_negatives=1, hide="none", **options)
        data = datamodule(graph, [-1], 2048, task=task)
        torch.manual_seed(0)
        model = lg.LinkPredictor(data.schema, "gcn", hidden_size=32, num_layers=1, lr=0.01)
        run = trainer(max_epochs=3, limit_val_batches=0)
        run.fit(model, data)
        return run.test(model, data, verbose=False)[0]["test/auroc"]

    assert 0.47 < auroc() < 0.53
    assert auroc(hold_out=False) > 0.6


@checks.interpreted
def test_the_triton_kernels_hide_too():
    placement = lg.Placement("device", "device")
    test_matrix.check_case(("link", "pair", 2), "homogeneous", "fixed", placement=placement)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "bys"}, "no relation 'bys'. Did you mean 'buys'"),
        ({"target": None}, "could be on any of"),
        ({"hide": "both"}, "hide: 'both' is unknown"),
        ({"hide": {"buys": "views"}}, "cannot be the reverse of"),
        ({"hide": {"views": "bought_by"}}, "but the targets are"),
        ({"hide": torch.arange(110)}, "do not pair up: edge 0"),
        ({"hide": torch.arange(5)}, "Give one for each of its 110 edges"),
        ({"hide": torch.arange(110) + 1}, "out of range"),
        ({"train": []}, "train split of .* is empty"),
        ({"test": [[0, 1], [2, 3]]}, "not pairs"),
        ({"train": [110]}, "out of range"),
        ({"fold": (5, 5)}, "fold must be"),
        ({"fold": (0, 5), "val": [1]}, "only one of"),
        ({"split": {"val": 0.1, "by": "time"}}, "has no times"),
        ({"split": {"val": 200}}, "empty training split"),
        ({"negatives": -1}, "at least 0"),
        ({"negatives": "degree"}, "a count or a NegativeSampler"),
        ({"negatives": lg.GivenNegatives()}, "train negatives .* are missing"),
        ({"negatives": lg.GivenNegatives(train=[1])}, "Give the task `train=`"),
        ({"negatives": lg.GivenNegatives(train=[1]), "train": [1, 2]}, r"shape \[2, k\]"),
        ({"negatives": lg.GivenNegatives(train=[25]), "train": [1]}, "out of range"),
        ({"eval_negatives": lg.RandomNegatives(shared=True)}, "cannot be shared"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(lg.InputError, match=message):
        task = lg.LinkTask(**{"target": "buys", **options})
        datamodule(linked("heterogeneous"), task=task).setup("fit")


def test_reverse_ids_must_map_back():
    graph = lg.Graph.from_tensors([[0, 0, 1], [1, 1, 0]])
    with pytest.raises(lg.InputError, match="do not pair up: edge 1"):
        datamodule(graph, task=lg.LinkTask(hide=[2, 2, 0]))
