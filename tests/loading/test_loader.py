import gc
import pickle
import sys
import threading
import time
import traceback

import psutil
import pytest
import torch

import lightning_gnn as lg
from lightning_gnn.loading.pipeline import Pipeline
from tests.helpers import (
    CITES,
    GRAPHS,
    batch_hash,
    batch_tensors,
    datamodule,
    heterogeneous,
    homogeneous,
    loader_threads,
    shop_spec,
)
from tests.processes import environment, run


def hashes(graph, **options):
    loader = datamodule(graph, **options).train_dataloader()
    return [batch_hash(batch) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("kind", GRAPHS)
def test_batches_are_identical_for_any_threads_and_depth(kind):
    expected = hashes(GRAPHS[kind](), prefetch=0)
    assert len(set(expected)) == len(expected)
    for prefetch, threads in [(1, 1), (2, 2), (9, 1), (3, 8), (50, 4)]:
        assert hashes(GRAPHS[kind](), prefetch=prefetch, num_threads=threads) == expected
    assert not set(hashes(GRAPHS[kind](), seed=1)) & set(expected)


def test_batches_are_identical_in_a_fresh_process():
    code = f"from {__name__} import *; print(hashes(heterogeneous()))"
    _, output = run(sys.executable, "-c", code, env=environment(PYTHONHASHSEED="123"))
    assert str(hashes(heterogeneous())) in output


@pytest.mark.parametrize("drop_last", [False, True])
def test_each_seed_comes_once_in_a_new_order(drop_last):
    graph = homogeneous()
    loader = datamodule(graph, drop_last=drop_last).train_dataloader()
    first, second = (torch.cat([batch.seeds for batch in loader]).tolist() for _ in range(2))
    assert first != second
    assert (len(loader), len(set(first))) == ((6, 48) if drop_last else (7, 50))
    assert len(first) == len(set(first) & set(graph.split("train").tolist()))


def test_seeds_sorted_by_label_are_mixed():
    y = torch.arange(4000) // 2000
    graph = lg.Graph.from_tensors([[0], [1]], y=y, train=range(4000))
    for batch in datamodule(graph, [], 400).train_dataloader():
        assert 0.4 < batch.y.float().mean() < 0.6


def test_kept_batches_stay_valid():
    graph = homogeneous(20_000, 400_000, train=4000)
    kept = list(datamodule(graph, [10, 10], 500).train_dataloader())
    for old, new in zip(kept, datamodule(graph, [10, 10], 500, prefetch=0).train_dataloader()):
        assert old.x.nbytes > 1 << 17  # large enough to come from the pool
        assert all(map(torch.equal, batch_tensors(old), batch_tensors(new)))


def test_work_starts_at_the_first_batch_and_stays_one_depth_ahead(monkeypatch):
    started, load = [], Pipeline.take_seeds
    monkeypatch.setattr(Pipeline, "take_seeds", lambda self, n: started.append(n) or load(self, n))
    iterator = iter(datamodule(homogeneous(), prefetch=3).train_dataloader())
    assert not started and not loader_threads()
    next(iterator)
    time.sleep(0.5)
    assert sorted(started) == [0, 1, 2, 3]


def test_a_background_error_arrives_in_order_with_its_traceback(monkeypatch):
    load = Pipeline.take_seeds

    def faulty_load(self, step):
        if step == 2:
            raise KeyError(threading.current_thread().name)
        return load(self, step)

    monkeypatch.setattr(Pipeline, "take_seeds", faulty_load)
    seen = []
    with pytest.raises(KeyError, match="loader") as caught:
        seen.extend(datamodule(homogeneous(), prefetch=4).train_dataloader())
    assert len(seen) == 2
    assert "faulty_load" in "".join(traceback.format_tb(caught.tb))
    assert not loader_threads()


def test_an_abandoned_iterator_leaves_no_thread():
    data = datamodule(homogeneous())
    for _ in data.train_dataloader():
        assert loader_threads()
        break
    assert not loader_threads()
    held = iter(data.val_dataloader())
    next(held)
    data.teardown("fit")
    assert not loader_threads()


def test_resources_level_off():
    loader = datamodule(homogeneous(20_000, 400_000, train=4000), [10, 10], 500).train_dataloader()
    process = psutil.Process()

    def epochs(count):
        for epoch in range(count):
            for step, _ in enumerate(loader):
                if epoch % 3 == 0 and step == 2:
                    break
        gc.collect()
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    before, after = epochs(10), epochs(50)
    assert after[0] < before[0] + 20e6
    assert after[1] <= before[1] and after[2] <= before[2]


def test_only_the_chosen_features_are_prefetched():
    graph = heterogeneous(features={"paper": {"year": torch.arange(90)}})
    data = datamodule(graph, node_features={"paper": ["year"]}, edge_features={"cites": ["x"]})
    batch = next(iter(data.train_dataloader()))
    fetched = {(t, k) for t, f in batch.features.items() for k in f if not f.column(k).is_lazy}
    assert fetched == {("paper", "year")}
    assert torch.equal(batch.features["paper"]["year"], batch.input_ids["paper"])
    for block in batch.blocks:
        assert [r for r, f in block.edge_features.items() if not f.column("x").is_lazy] == [CITES]
    assert set(batch.x) == {"paper", "author"}


@pytest.mark.parametrize("kind", GRAPHS)
def test_every_tensor_moves_with_the_batch(kind):
    batch = next(iter(datamodule(GRAPHS[kind]()).train_dataloader()))
    batch.extra = {"mine": [torch.zeros(2)]}
    moved = batch.to("meta")
    assert all(t.is_meta for t in (*batch_tensors(moved), moved.extra["mine"][0]))
    assert all(t.is_cpu for t in batch_tensors(batch))
    assert batch.to("cpu").blocks[0] is batch.blocks[0]


def test_a_pickled_datamodule_holds_no_data(tmp_path):
    data = datamodule(shop_spec(tmp_path, items=40_000), batch_size=5000)
    expected = [batch_hash(batch) for batch in data.val_dataloader()]
    assert len(pickle.dumps(data)) < 1e6
    assert [batch_hash(b) for b in pickle.loads(pickle.dumps(data)).val_dataloader()] == expected


def test_unlabelled_seeds_are_left_out_with_a_warning():
    graph = lg.Graph.from_tensors([[0], [1]], y=[0, -1, 1], train=[0, 1, 2])
    with pytest.warns(UserWarning, match=r"1 train node\(s\).*no label, for example 1"):
        batch = next(iter(datamodule(graph, shuffle=False).train_dataloader()))
    assert batch.seeds.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": lg.NodeTask(train=[])}, r"train split of \['node'\] is empty"),
        ({"task": lg.NodeTask(train=[1, 200])}, r"train seeds.*1 id\(s\) out of range.* 200"),
        ({"task": lg.NodeTask("nod")}, "Did you mean 'node'"),
        ({"batch_size": 0}, "batch_size must be an integer of at least 1, not 0"),
        ({"batch_size": 99, "drop_last": True}, "would drop all 50"),
        ({"eval_sampler": lg.NeighborSampler([1])}, r"eval_sampler has 1 fan-out\(s\)"),
        ({"node_features": ["y"]}, "no feature 'y'"),
        ({"partitions": 2}, "apply to a spec"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(lg.InputError, match=message):
        len(datamodule(homogeneous(), **options).train_dataloader())


def test_misuse_of_a_batch_is_explained():
    batch = next(iter(datamodule(homogeneous()).train_dataloader()))
    with pytest.raises(lg.InputError, match="number of fan-outs must equal"):
        batch.outputs(batch.blocks[0].inputs(batch.x)[1])
    with pytest.raises(lg.InputError, match='reduction="none"'):
        batch.mean(torch.tensor(1.0))
