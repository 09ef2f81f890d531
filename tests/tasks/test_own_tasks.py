import pyarrow.parquet as pq
import pytest
import torch

import lightning_gnn as lg
from tests.helpers import GRAPHS, batch_hash, datamodule, homogeneous, predictor, trainer, typed
from tests.tasks.graphs import EDGE, carried, linked
from tests.tasks.own import Differences, Weighted


@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_task_over_nodes_gives_the_node_tasks_batches_and_its_own_field(kind, workers):
    graph = GRAPHS[kind]()
    ours = datamodule(graph).train_dataloader()
    theirs = datamodule(graph, task=Weighted(), num_workers=workers).train_dataloader()
    for expected, batch in zip(ours, theirs, strict=True):
        assert batch_hash(batch) == batch_hash(expected)
        assert type(batch.weight) is type(batch.seeds)
        (weight,), (seeds,) = (typed(each, "_").values() for each in (batch.weight, batch.seeds))
        assert weight.equal(seeds / 10)


def test_fields_move_with_the_batch_and_reach_pyg():
    data = datamodule(linked("homogeneous"), task=Differences())
    batch = next(iter(data.train_dataloader()))
    moved = batch.to("meta")
    assert moved.ends.is_meta and moved.note == "text" and not batch.ends.is_meta
    assert batch.to_pyg().ends.equal(batch.ends)
    assert not hasattr(batch, "weight")


def test_a_task_hides_and_holds_out_pairs_with_their_reverses():
    graph = linked("homogeneous")
    held_out = set(zip(*(ends.tolist() for ends in graph.find_edges(range(30, 42)))))
    everything = set(zip(*(ends.tolist() for ends in graph.find_edges(range(152)))))
    for batch in datamodule(graph, [-1] * 5, task=Differences()).train_dataloader():
        banned = held_out | set(zip(*batch.ends.tolist()))
        banned |= {(b, a) for a, b in banned}
        edges = set(carried(batch, EDGE))
        assert not edges & banned and len(edges) > 0.8 * len(everything - banned)


def test_predict_writes_a_tasks_own_columns():
    class Model(torch.nn.Module):
        def forward(self, batch):
            src, dst = batch.outputs(batch.input_ids).view(2, -1)
            return src - dst

    data = datamodule(linked("homogeneous"), [], 3, task=Differences())
    rows = pq.read_table(lg.predict(Model(), data, "out")).to_pydict()
    assert list(rows) == ["a", "b", "difference"] and len(rows["a"]) == 7
    assert rows["difference"] == [a - b for a, b in zip(rows["a"], rows["b"])]


def test_a_ready_module_trains_and_predicts_on_a_users_task():
    weights = []
    for task in (lg.NodeTask(), Weighted()):
        data = datamodule(homogeneous(), task=task)
        trainer().fit(model := predictor(data), data)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)
    table = pq.read_table(lg.predict(model, data, "out"))
    assert table.column_names == ["id", "prediction", "score_0", "score_1", "score_2"]


def test_a_ready_module_refuses_a_tasks_own_label():
    class Parity(Weighted):
        def label(self, schema, target):
            return lg.LabelSchema("class", 2, ("even", "odd"))

    data = datamodule(homogeneous(), task=Parity())
    with pytest.raises(lg.InputError, match="has its own for 'node'"):
        trainer().fit(predictor(data), data)


def test_a_built_in_task_can_be_extended():
    class Short(lg.LinkTask):
        def seeds(self, graph, split):
            return super().seeds(graph, "val" if split == "test" else split)

    data = datamodule(homogeneous(), task=Short())
    assert data.num_seeds("test") == data.num_seeds("val") > 0


def task_of(take=None, seeds=None):
    class Listed(lg.SeedSet):
        def __len__(self):
            return 4

        def take(self, step):
            return take(torch.from_numpy(step.local_positions))

    class Own(lg.Task):
        def targets(self, graph):
            return ["node"]

        def seeds(self, graph, split):
            return seeds(graph) if seeds else Listed()

    return Own()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (task_of(seeds=lambda g: [1, 2]), "Return a SeedSet"),
        (task_of(seeds=lambda g: lg.NodeSeeds(g, [1, 2], labels=g.labels())), "row for each seed"),
        (task_of(seeds=lambda g: lg.NodeSeeds(g, [200])), "out of range"),
        (task_of(lambda ids: ids), "Return `lg.Seeds"),
        (task_of(lambda ids: lg.Seeds({"node": ids[:1]})), "local_positions"),
        (task_of(lambda ids: lg.Seeds({"nodes": ids})), "Did you mean 'node'"),
        (task_of(lambda ids: lg.Seeds({"node": ids - 1})), "out of range"),
        (task_of(lambda ids: lg.Seeds({"node": ids}, {"node": ids[:2]})), "row for each"),
        (task_of(lambda ids: lg.Seeds({"node": ids}, fields={"x": ids})), "Rename the field"),
    ],
)
def test_a_mistake_is_named(task, message):
    with pytest.raises(lg.InputError, match=message):
        next(iter(datamodule(homogeneous(), task=task).train_dataloader()))


def test_time_is_refused_unless_declared():
    class Timed(Weighted):
        supports_time = True

        def seeds(self, graph, split):
            return lg.NodeSeeds(graph, [4, 4], times=[0, 2000])

    graph = homogeneous(edge_time=torch.arange(1200))
    sampler = lg.NeighborSampler([-1], temporal="uniform")
    with pytest.raises(lg.InputError, match="supports_time"):
        datamodule(graph, task=Weighted(), sampler=sampler)
    (batch,) = datamodule(graph, task=Timed(), sampler=sampler).val_dataloader()
    degree = int((graph.find_edges(range(1200))[1] == 4).sum())
    assert batch.blocks[0].adjacency.counts().tolist() == [0, degree]


@pytest.mark.parametrize(
    ("hide", "counts"), [({"buys": "sold_to"}, [1, 1]), ("edge", [1]), ("none", [])]
)
def test_hiding_pairs_honours_hide(hide, counts):
    edges = {
        ("u", "buys", "i"): [[0, 1, 2], [0, 1, 2]],
        ("i", "sold_to", "u"): [[0, 1, 2], [0, 2, 1]],
    }
    excluder = lg.EdgeExcluder(lg.Graph.from_tensors(edges), ["buys"], hide)
    hidden = excluder.hide_pairs("buys", [0], [0])
    assert [len(each) for each in hidden.values()] == counts
    assert [len(each) for each in (hidden | hidden).values()] == [2 * n for n in counts]


def batch_of(**options):
    class Given(lg.SeedSet):
        def __len__(self):
            return 2

        def take(self, step):
            return lg.Seeds({"node": torch.arange(2)}, **options)

    class Own(lg.NodeTask):
        def seeds(self, graph, split):
            return Given()

    graph = lg.Graph.from_tensors([[0], [1]], y=[0, 1])
    return next(iter(lg.GraphDataModule(graph, Own(), prefetch=0).train_dataloader()))


def test_edge_ids_are_not_taken_for_hidden_edges():
    with pytest.raises(lg.InputError, match="hide_pairs"):
        batch_of(hidden={"edge": torch.arange(1)})


def test_a_field_is_readable_under_its_name_or_refused():
    assert batch_of(fields={"pairs": torch.ones(2, 2)}).pairs.shape == (2, 2)
    with pytest.raises(lg.InputError, match="'pool' is a name of Batch"):
        batch_of(fields={"pool": torch.ones(2)})
