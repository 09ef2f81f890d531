"""Stores, caches and compact storage, against a plain gather."""

import os
import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.features.device_store import DeviceStore
from lightning_gnn.kernels.device import open_device
from lightning_gnn.placement import host
from tests.features.test_frame import Counting
from tests.gpu import checks
from tests.helpers import datamodule, homogeneous, predictor, simple_spec, trainer, write_spec


class Threaded(Counting):
    """A user's store, which answers with futures."""

    executor = ThreadPoolExecutor(2)

    def read(self, ids):
        return self.executor.submit(super().read, ids)


def disk(folder, rows, **options):
    np.save(path := Path(folder, "rows.npy"), rows.numpy())
    return lg.DiskStore(path, **options)


def on_device(storage, place, cached_rows):
    store = DeviceStore(open_device(torch.device("cpu")))
    if isinstance(storage, torch.Tensor) and place != "mapped":
        store.load([storage]) if place == "device" else store.pin([storage], lambda _: None)
    if storage.nbytes:
        store.cache(
            storage, np.arange(len(storage))[::-3], cached_rows * storage.nbytes // len(storage)
        )
    return store.rows_of(storage)


@checks.interpreted
@given(
    base=st.sampled_from(["tensor", "disk", "user"]),
    shape=st.sampled_from([(), (0,), (3,), (5, 7), (1100,)]),
    dtype=st.sampled_from([torch.int8, torch.float16, torch.float64]),
    caches=st.lists(st.integers(0, 400), max_size=2),
    gpu=st.none() | st.tuples(st.sampled_from(checks.PLACES), st.integers(0, 99)),
    seed=st.integers(0, 9),
)
def test_any_stack_equals_a_plain_gather_under_concurrent_readers(
    base, shape, dtype, caches, gpu, seed
):
    rows = torch.randint(100, (300, *shape), generator=torch.Generator().manual_seed(seed)).to(
        dtype
    )
    with tempfile.TemporaryDirectory() as folder:
        store = {"tensor": rows, "user": Threaded(rows), "disk": disk(folder, rows, threads=3)}[
            base
        ]
        for capacity in caches:
            store = lg.CachedStore(store, capacity * (rows[0].nbytes + 36))
        column = lg.Column(on_device(store, *gpu) if gpu else store)

        def reader(number):
            rng = np.random.default_rng([seed, number])
            for _ in range(2 if gpu else 15):
                # Two reads are in flight at once, and finish in the other order.
                picks = [rng.zipf(1.2, rng.integers(60 if gpu else 200)) % 300 for _ in range(2)]
                parts = [column.select(ids) for ids in picks]
                for part in parts:
                    part.start()
                assert all(p.read().equal(rows[ids]) for p, ids in zip(parts[::-1], picks[::-1]))

        with ThreadPoolExecutor(4) as readers:
            list(readers.map(reader, range(4)))


def test_a_scan_leaves_the_cache_its_hot_rows():
    source = Counting(torch.randn(5000, 16))
    cache, hot = lg.CachedStore(source, 100 * (64 + 36)), torch.arange(70)
    assert cache.capacity == 100
    for ids in (hot, hot, *torch.arange(70, 5000).split(150), hot):
        cache.read(ids).result()
    assert source.reads[-1][0] > 70  # the last read asked nothing of it
    assert (cache.hits, cache.misses) == (140, 5000)


def test_the_cache_follows_a_working_set_that_moves():
    cache = lg.CachedStore(source := Counting(torch.randn(5000)), 100 * 40)
    for start in range(0, 1000, 10):
        cache.read(torch.arange(start, start + 60)).result()
    assert [len(ids) for ids in source.reads[1:]] == [10] * 99


@pytest.mark.parametrize("direct", [True, False])
def test_wide_rows_and_offsets_past_2_to_the_32(tmp_path, monkeypatch, direct):
    if not direct:
        monkeypatch.delattr(os, "O_DIRECT")
    rows = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.int32, (7000, 160_001))
    rows[[0, 6999]] = np.arange(2 * 160_001).reshape(2, -1)
    rows.flush()
    store = pickle.loads(pickle.dumps(lg.DiskStore(tmp_path / "big.npy")))
    assert np.array_equal(
        lg.Column(store).select([6999, 1, 0, 6999]).read(), rows[[6999, 1, 0, 6999]]
    )
    assert direct or not store.direct


def test_bad_files_and_stores_are_named(tmp_path):
    store = disk(tmp_path, torch.ones(5000, 4))
    os.truncate(store.path, 9000)
    with pytest.raises(OSError, match=r"Cannot read .*rows.npy at byte"):
        lg.Column(store).select([4999]).read()
    with pytest.raises(lg.InputError, match="not a whole .npy file"):
        lg.DiskStore(store.path)
    with pytest.raises(lg.InputError, match="not stored by rows"):
        disk(tmp_path, torch.ones(3, 4).T)
    wrong = Counting(torch.ones(3))
    wrong.rows = wrong.rows.double()
    with pytest.raises(lg.InputError, match="Counting.read gave torch.float64 .* torch.float32"):
        lg.Column(wrong).read()


def test_the_reads_of_a_batch_overlap():
    meeting = threading.Barrier(2, timeout=20)

    class Rendezvous(Threaded):
        def read(self, ids):
            return self.executor.submit(lambda: (meeting.wait(), self.rows[ids])[1])

    a, b = torch.randn(2, 200, 3)
    graph = homogeneous(x=lg.CachedStore(Rendezvous(a), 999), features={"b": Rendezvous(b)})
    batch = next(iter(datamodule(graph, prefetch=0).val_dataloader()))
    assert_close(dict(batch.features), {"x": a[batch.input_ids], "b": b[batch.input_ids]})


def stored(folder, dtype="float32"):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((80, 4)) * [1, 100, 0.01, 0] + [0, 5, 0, 7]
    node = {"files": "nodes.parquet", "features": "x", "label": "y", "split": {"val": 0.2}}
    edge = {"files": "edges.parquet", "features": "w", "dtype": dtype}
    spec = write_spec(
        folder,
        simple_spec({**node, "dtype": dtype}, edge),
        nodes_parquet={"id": np.arange(80), "x": x.tolist(), "y": np.arange(80) % 2},
        edges_parquet={
            "a": rng.integers(80, size=400),
            "b": np.arange(400) % 80,
            "w": rng.random(400),
        },
    )
    return lg.build_dataset(spec, folder / dtype), torch.from_numpy(x)


PLACEMENTS = [lg.Placement(features="disk", cpu_cache_bytes=2000)]
if os.environ.get("TRITON_INTERPRET"):
    PLACEMENTS += [lg.Placement("device", "disk", 300, 2000), lg.Placement("mapped", "pinned")]


@pytest.mark.parametrize("placement", PLACEMENTS, ids=repr)
@pytest.mark.parametrize(("dtype", "width"), [("float16", 2), ("bfloat16", 2), ("int8", 1)])
def test_compact_features_are_widened_in_every_tier(tmp_path, dtype, width, placement):
    graph, x = stored(tmp_path, dtype)
    assert graph.node_features().column("x").storage.nbytes == x.numel() * width
    batch = next(iter(datamodule(graph).val_dataloader()))
    assert batch.x.dtype == batch.blocks[0].edge_features["x"].dtype == torch.float32
    if dtype == "int8":
        assert ((batch.x - x[batch.input_ids]).abs() <= (x.amax(0) - x.amin(0)) / 507).all()
    else:
        assert_close(batch.x, x[batch.input_ids].to(getattr(torch, dtype)).float())
    checks.check_batches("cpu", graph, placement, batch_size=40)


def test_features_beyond_the_memory_stay_on_disk(tmp_path, monkeypatch):
    graph, threads = stored(tmp_path)[0], set(threading.enumerate())
    expected = checks.fit(graph, "sage")
    monkeypatch.setattr(host, "host_bytes", lambda: 2800)
    checks.assert_same_fit(checks.fit(graph, "sage"), expected)
    trainer().fit(predictor(data := datamodule(graph)), data)
    assert "of features on disk" in data.placement_summary
    assert 0 < data.cpu_cache_hit_rate < 1
    assert set(threading.enumerate()) <= threads


def test_a_built_graph_takes_a_store(tmp_path):
    graph, rows = stored(tmp_path)[0], torch.randn(80, 9)
    more = pickle.loads(pickle.dumps(graph.with_features({"x": disk(tmp_path, rows)})))
    batch = next(
        iter(datamodule(more, placement=lg.Placement(cpu_cache_bytes="1KB")).val_dataloader())
    )
    assert_close(batch.x, rows[batch.input_ids])
    assert (graph.schema.feature_size(), more.schema.feature_size()) == (4, 9)
    assert more.fingerprint != graph.fingerprint


@pytest.mark.parametrize(
    ("placement", "options", "message"),
    [
        (lg.Placement(features="disk"), {}, "needs a whole built dataset"),
        (lg.Placement(cpu_cache_bytes=99), {}, "in memory or mapped"),
        (lg.Placement(features="pinned"), {"x": Counting(torch.ones(200))}, "needs tensors"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(placement, options, message):
    with pytest.raises(lg.InputError, match=message):
        _ = datamodule(homogeneous(**options), placement=placement).placement_summary
