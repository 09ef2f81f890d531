"""Users' samplers and transforms, in threads and in worker processes."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch
from torch.testing import assert_close

import lightning_gnn as lg
from tests.features.test_frame import Counting
from tests.gpu import checks
from tests.helpers import GRAPHS, datamodule, homogeneous, loader_threads, predictor, trainer, typed
from tests.tasks.graphs import EDGE, carried, labelled_pairs, linked


class Heaviest(lg.Sampler):
    """Keeps the two edges with the largest first feature."""

    def __init__(self):
        super().__init__(num_hops=2)

    def choose(self, hop):
        scores = hop.graph.edge_features(hop.relation).select(hop.edge_ids)["x"][:, 0]
        return hop.top(scores, 2)


class Coin(lg.Sampler):
    def choose(self, hop):
        return hop.random(hop.edge_ids) < 0.5

    def finish(self, batch):
        name, seeds = next(iter(typed(batch.seeds, ["node"]).items()))
        batch.own = {"x": [lg.Fetch("x", seeds, name)]}


def noisy(batch):
    batch.noise = torch.randn(3, generator=batch.generator())
    for frame in typed(batch.features, "_").values():
        frame["mask"] = torch.rand(frame.num_rows, generator=batch.generator("mask")) < 0.5
    batch.blocks[0].edge_index  # noqa: B018


def doubled(batch):
    batch.double = 2 * batch.own["x"][0]


def shared_files():
    """This process's own, since other tests use /dev/shm at the same time."""
    return {part.path for part in psutil.Process().memory_maps() if "/dev/shm" in part.path}


def everything(batch):
    masks = [frame["mask"] for frame in typed(batch.features, "_").values()]
    return [*checks.every_tensor(batch), *masks, batch.noise, batch.own["x"][0], batch.double]


def test_a_sampler_of_the_users_own():
    graph = homogeneous()
    (src, dst), scores = graph.find_edges(range(1200)), graph.edge_features()["x"][:, 0]
    for block in next(iter(datamodule(graph, sampler=Heaviest()).val_dataloader())).blocks:
        best = [
            sorted((dst == v).nonzero()[:, 0].tolist(), key=lambda e: -scores[e])[:2]
            for v in block.dst_ids
        ]
        assert sorted(block.edge_ids.tolist()) == sorted(e for edges in best for e in edges)
        assert_close(block.src_ids[block.edge_index[0]], src[block.edge_ids])


def test_it_is_never_offered_a_hidden_edge():
    for batch in datamodule(
        linked("homogeneous"), task=lg.LinkTask(), sampler=Heaviest()
    ).train_dataloader():
        assert not set(labelled_pairs([batch], EDGE, 1)) & set(carried(batch, EDGE))


@pytest.mark.parametrize("kind", GRAPHS)
def test_batches_are_identical_for_any_number_of_workers(kind):
    def run(**options):
        stages = {"sampler": Coin(2), "before_fetch": noisy, "after_fetch": [doubled]}
        data = datamodule(graph, **stages, **options)
        loaders = (data.train_dataloader(), data.train_dataloader(), data.val_dataloader())
        return [everything(batch) for loader in loaders for batch in loader]

    graph, files = GRAPHS[kind](), shared_files()
    expected = run(prefetch=0)
    assert len({tuple(tensors[-3].tolist()) for tensors in expected}) == len(expected)
    name = "node" if kind == "homogeneous" else "paper"
    assert_close(expected[0][-1], 2 * graph.node_features(name)["x"][expected[0][0]])
    for workers in (0, 1, 3):
        assert_close(found := run(num_workers=workers), expected, rtol=0, atol=0)
        assert found and shared_files() <= files
    assert not multiprocessing.active_children() and not loader_threads()


def test_workers_sample_and_the_main_process_fetches():
    def mark(batch):
        batch.pid = os.getpid()
        batch.edges = lg.Fetch("x", [[3], [4]], relation="edge")

    graph = homogeneous(x=(store := Counting(torch.randn(200, 6))))
    batches = list(datamodule(graph, before_fetch=mark, num_workers=2).train_dataloader())
    assert len({batch.pid for batch in batches} - {os.getpid()}) == 2
    assert sorted(store.reads) == sorted(batch.input_ids.tolist() for batch in batches)
    assert_close(batches[0].edges, graph.edge_features()["x"][3:5, None])
    assert not any(tensor.is_shared() for tensor in checks.every_tensor(batches[0]))


@pytest.mark.parametrize(
    "task", [lg.LinkTask(), lg.AnchorTask(), lg.EdgeTask()], ids=lambda t: type(t).__name__
)
def test_other_tasks_cross_the_pipe(task):
    loaders = (
        datamodule(linked("homogeneous"), task=task, num_workers=n).train_dataloader()
        for n in (0, 2)
    )
    for batches in zip(*loaders, strict=True):
        assert_close(
            *(
                [b.pairs, b.pair_labels, b.output_ids, *b.blocks[0].adjacency.degrees()]
                for b in batches
            )
        )


def test_a_fit_with_workers_equals_one_without():
    def weights(workers):
        data = datamodule(homogeneous(), num_workers=workers)
        trainer(max_epochs=2, val_check_interval=3).fit(model := predictor(data, "gcn"), data)
        return model.state_dict()

    assert_close(weights(2), weights(0))
    assert not multiprocessing.active_children()


@checks.interpreted
def test_stages_on_a_device():
    def run(**options):
        data = datamodule(
            homogeneous(), sampler=Coin(1), before_fetch=noisy, after_fetch=doubled, **options
        )
        return [everything(batch) for batch in data.val_dataloader()]

    with pytest.warns(UserWarning, match="Coin has no GPU kernel. Using CPU sampling"):
        assert_close(run(placement=lg.Placement(features="device"), num_workers=1), run())


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "died with exit code -9"),
        (lambda _: {}["mine"], KeyError, "mine"),
        (lambda _: 5, lg.InputError, "gave int. Return the batch"),
        (lambda b: setattr(b, "f", lambda: 0), Exception, "pickle"),
        (lambda b: setattr(b, "f", lg.Fetch("y", [0])), lg.InputError, "no feature 'y'"),
        (lambda b: setattr(b, "f", lg.Fetch("x", [200])), lg.InputError, "out of range"),
    ],
)
@pytest.mark.timeout(60)
def test_a_workers_failure_is_an_error(fault, error, message):
    with pytest.raises(error, match=message):
        list(datamodule(homogeneous(), before_fetch=fault, num_workers=2).train_dataloader())
    assert not multiprocessing.active_children()


@pytest.mark.timeout(60)
def test_an_abandoned_pass_ends_its_workers():
    def slow(batch):
        time.sleep(100 * (batch.seeds[0] > 0))

    task = lg.NodeTask(val=range(99))
    data = datamodule(homogeneous(), task=task, before_fetch=slow, num_workers=2)
    batches = iter(data.val_dataloader())
    next(batches)
    data.teardown()
    assert not multiprocessing.active_children()
    del batches
    next(iter(data.val_dataloader()))  # and one that is merely dropped
    assert not loader_threads() and not multiprocessing.active_children()


@pytest.mark.parametrize("choice", [None, [10**6], torch.ones(1, 1).bool()])
def test_a_bad_choice_is_named(choice):
    sampler = Coin(1)
    sampler.choose = lambda _: choice
    with pytest.raises(lg.InputError, match="Coin.choose gave no choice of edges"):
        next(iter(datamodule(homogeneous(), sampler=sampler).val_dataloader()))


def test_workers_do_not_repeat_global_random_numbers():
    data = datamodule(
        homogeneous(), before_fetch=lambda b: setattr(b, "r", torch.rand(())), num_workers=2
    )
    numbers = [float(batch.r) for _ in range(2) for batch in data.train_dataloader()]
    assert len(set(numbers)) == len(numbers)


class Timed(Coin):
    temporal = "uniform"


class Overriding(lg.NeighborSampler):
    choose = Coin.choose


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after_fetch": lambda b: setattr(b, "f", lg.Fetch("x", [0]))}, "a Fetch after fetching"),
        (
            {"before_fetch": lambda b: b.x.sum() and None, "num_workers": 1},
            "tried to read Counting",
        ),
        ({"sampler": Timed(1)}, "but not `supports_time`"),
        ({"sampler": Overriding([2])}, "would never run"),
    ],
)
def test_a_stage_that_cannot_work_is_refused(options, message):
    graph = homogeneous(x=lg.CachedStore(Counting(torch.ones(200, 2)), 999), node_time=range(200))
    with pytest.raises(lg.InputError, match=message):
        next(iter(datamodule(graph, **options).val_dataloader()))
