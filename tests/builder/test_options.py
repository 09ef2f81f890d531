"""Partitioners, splitters, encodings, and the build's own process."""

import os
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import lightning_gnn as lg
from lightning_gnn.builder import dataset
from lightning_gnn.graph.cut import divide
from tests.builder.graphs import build, splits_of, stored
from tests.helpers import shop_spec, simple_spec, trainer, write_spec
from tests.processes import run

LAST_YEAR = 2007
NODES = "id,p,year\n" + "".join(f"{i},{i % 3},{2000 + i}\n" for i in range(1, 10))


def members(graph):
    bounds = graph.partitions()
    return [graph.original_ids(range(a, b)).tolist() for a, b in pairwise(bounds)]


class ByRest(lg.Partitioner):
    def __init__(self, divisor):
        self.divisor = divisor

    def assign(self, node_type, ids, partitions):
        return ids % self.divisor


class ByYear(lg.Splitter):
    def split(self, rows):
        return np.where(
            rows["year"].astype(int) > LAST_YEAR, "test", np.where(rows["id"] > 1, "train", None)
        )


def test_partitioners(tmp_path):
    def parts(node=None, **options):
        return members(build(tmp_path, node, options={"partitions": 3, **options}, nodes_csv=NODES))

    assert parts(partitioner="range") == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert (
        parts(partitioner=ByRest(3))
        == parts({"partition": "p"})
        == [[3, 6, 9], [1, 4, 7], [2, 5, 8]]
    )
    assert parts(partitioner=ByRest(2))[2] == []
    with pytest.raises(lg.InputError, match="ByRest.assign gave .* from 0 to 2"):
        parts(partitioner=ByRest(4))
    with pytest.raises(lg.InputError, match=r"'year' has 9 row\(s\) with none of the 3"):
        parts({"partition": "year"})


def test_metis_cuts_few_edges_balances_and_saves_its_assignment(tmp_path):
    rng, count = np.random.default_rng(0), 2000
    src = rng.integers(count, size=20_000)
    dst = np.where(
        rng.random(len(src)) < 0.9, src // 50 * 50 + rng.integers(50, size=len(src)), src[::-1]
    )
    table = {"id": np.arange(count), "s": np.where(np.arange(count) < 400, "train", "test")}
    files = {"nodes_parquet": table, "edges_parquet": {"a": src, "b": dst}}

    def by(partitioner):
        options = {"partitions": 4, "partitioner": partitioner}
        return build(tmp_path, {"split": "s"}, {"files": "edges.parquet"}, options, **files)

    hashed, graph = divide(by("hash")), by("metis")
    found, seeds = divide(graph), np.histogram(graph.split("train"), graph.partitions())[0]
    owner = {node: p for p, nodes in enumerate(members(graph)) for node in nodes}
    assert found.cut.sum() == sum(owner[a] != owner[b] for a, b in zip(src, dst))
    assert found.cut.sum() < hashed.cut.sum() / 3
    assert all(load.max() < 1.05 * load.mean() for load in (found.nodes, found.edges, seeds))
    again = lg.build_dataset(tmp_path, "again", partitioner=tmp_path / "root/assignment.parquet")
    assert stored(again).items() <= stored(graph).items()


def test_a_splitter_and_a_build_for_inference(tmp_path):
    graph = build(tmp_path, options={"splitter": ByYear("n", ["year"])}, nodes_csv=NODES)
    assert splits_of(graph) == [{2, 3, 4, 5, 6, 7}, set(), {8, 9}]
    edge = {"positives": {"files": "absent.csv"}, "split": "absent"}
    graph = build(tmp_path, {"split": "absent"}, edge, {"inference": True})
    assert not any(
        t.splits or t.label_edges
        for t in [*graph.schema.nodes.values(), *graph.schema.edges.values()]
    )


def test_a_changed_constant_of_a_splitter_rebuilds(tmp_path, monkeypatch):
    for year in (2003, 2005):
        monkeypatch.setitem(globals(), "LAST_YEAR", year)
        graph = build(tmp_path, options={"splitter": ByYear("n", "year")}, nodes_csv=NODES)
        assert min(splits_of(graph)[2]) == year - 1999


def test_the_manner_of_reading_changes_nothing(tmp_path):
    spec = shop_spec(tmp_path)
    plain = stored(lg.build_dataset(spec, "a"))
    reading = {"node_reading": {"batch_size": 3}, "edge_reading": {"threads": 1, "batch_size": 1}}
    assert stored(lg.build_dataset(spec, "b", parallel=False, **reading)) == plain


RULES = [
    {"column": "age", "standardize": True, "fill": "mean"},
    {"column": "city", "categorical": True, "fill": "none"},
]
PEOPLE = {"features": RULES, "label": "y", "split": "s"}


def test_encodings_are_learned_on_training_rows_and_travel_with_the_checkpoint(tmp_path, caplog):
    rows = "1,10,Oslo,a,train\n2,30,Rome,b,train\n3,,Oslo,c,train\n4,1000,,a,test\n"
    graph = build(tmp_path / "old", PEOPLE, nodes_csv=f"id,age,city,y,s\n{rows}")
    expected = [[-1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [98, 0, 0, 1]]
    assert graph.node_features()["x"].tolist() == expected
    (run := trainer()).fit(lg.NodePredictor(graph.schema, hidden_size=2), lg.GraphDataModule(graph))
    run.save_checkpoint("model.ckpt")

    later = {"nodes_csv": "id,age,city,y,s\n1,40,Rome,c,train\n2,,Bonn,c,test\n"}
    new = build(tmp_path / "new", PEOPLE, options={"encode_like": "model.ckpt"}, **later)
    assert new.node_features()["x"].tolist() == [[2, 0, 1, 0], [0, 0, 0, 0]]
    assert (new.labels().tolist(), "'Bonn'" in caplog.text) == ([2, 2], True)
    model = lg.NodePredictor.load_from_checkpoint("model.ckpt")
    assert trainer().test(model, lg.GraphDataModule(new), verbose=False)
    with pytest.raises(lg.InputError, match="encode_like|does not fit"):
        trainer().test(model, lg.GraphDataModule(build(tmp_path / "new", PEOPLE, **later)))


class Broken(lg.Partitioner):
    def assign(self, node_type, ids, partitions):
        raise KeyError(os.getpid())


def test_an_error_in_the_builds_process_arrives_whole(tmp_path):
    with pytest.raises(KeyError) as caught:
        build(tmp_path, options={"partitioner": Broken()}, nodes_csv=NODES)
    assert caught.value.args[0] != os.getpid()
    assert "in assign" in str(caught.value.__cause__)


def test_a_script_needs_no_main_guard(tmp_path):
    shop_spec(tmp_path)
    Path("script.py").write_text(
        "import torch, lightning_gnn as lg\n"
        "torch.set_num_threads(2)\n"
        "print('once', torch.ones(999, 999).exp().sum())\n"
        "class Mine(lg.Partitioner):\n"
        "    def assign(self, name, ids, count): return [torch.ones(9**6).sum() > 0] * len(ids)\n"
        "print(lg.build_dataset('.', 'root', partitions=2, partitioner=Mine()).partitions('n'))\n"
    )
    _, output = run(sys.executable, "script.py", timeout=100)
    assert (output.count("once"), "(0, 0, 40)" in output) == (1, True)


def anonymous_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_input_of_four_times_the_limit_builds_within_it(tmp_path, monkeypatch):
    rng, limit, count = np.random.default_rng(0), 60 * 10**6, 1_500_000
    ids = rng.permutation(count) * 2**40 + 1
    x = pa.FixedSizeListArray.from_arrays(rng.random(count * 20, np.float32), 20)
    pairs = {"a": rng.choice(ids, 5 * count), "b": rng.choice(ids, 5 * count)}
    pairs["b"][: 2 * count] = ids[0]  # a hub, whose edges alone exceed the limit
    spec = simple_spec({"files": "nodes.parquet", "features": "x"}, {"files": "edges.parquet"})
    write_spec(tmp_path, spec, nodes_parquet={"id": ids, "x": x}, edges_parquet=pairs)
    in_child = dataset.in_child

    def watched(work):
        sizes = [anonymous_bytes()]

        def watch():
            while True:
                time.sleep(0.005)
                sizes.append(anonymous_bytes())

        threading.Thread(target=watch, daemon=True).start()
        graph = work()
        Path("growth").write_text(str(max(sizes) - sizes[0]))
        return graph

    monkeypatch.setattr(dataset, "in_child", lambda work: in_child(lambda: watched(work)))
    graph = lg.build_dataset(tmp_path, "root", memory_limit=limit)
    assert int(Path("growth").read_text()) < limit
    some = rng.integers(graph.num_edges(), size=1000)
    rows, (src, dst) = graph.original_edge_ids(some), graph.find_edges(some)
    assert (graph.original_ids(src) == pairs["a"][rows]).all()
    assert (graph.original_ids(dst) == pairs["b"][rows]).all()
    first = graph.node_features()["x"][graph.internal_ids(ids[:9])]
    assert first.equal(torch.tensor(x[:9].to_pylist()))
