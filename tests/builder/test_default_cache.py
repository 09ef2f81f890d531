"""The default cache keeps only the latest datasets of objects in memory."""

import os
import pickle
from multiprocessing import get_context

import pytest
import scipy.sparse

import lightning_gnn as lg
from lightning_gnn.builder.storage import temporary
from tests.helpers import shop_spec


@pytest.fixture(autouse=True)
def _keep_two(monkeypatch):
    monkeypatch.setattr(temporary, "KEPT_ROOTS", 2)


def version(number, root=None):
    return lg.build_dataset(scipy.sparse.eye(number), root)


def root_of(graph):
    return graph.path.parent.parent


def build_others():
    for number in (21, 22):
        version(number)


def test_the_latest_used_stay(tmp_path):
    roots = [root_of(version(number)) for number in (1, 2, 1, 3)]
    kept = {path for path in tmp_path.glob("cache/lightning_gnn/*") if path.is_dir()}
    assert kept == {roots[0], roots[3]}
    assert version(2).num_nodes() == 2


def hold(path, pipe):
    graph = lg.Graph.open(path)
    pipe.send(graph.num_nodes())
    pipe.poll(60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataset_stays_while_any_process_has_it_open():
    theirs = version(1).path
    context = get_context("fork")
    pipe, their_pipe = context.Pipe()
    process = context.Process(target=hold, args=(theirs, their_pipe))
    process.start()
    assert pipe.recv() == 1
    ours = version(2)
    build_others()
    assert [lg.Graph.open(path).num_nodes() for path in (theirs, ours.path)] == [1, 2]
    pipe.send("done")
    process.join()
    version(22)
    assert not theirs.parent.parent.exists()


def test_a_pickled_dataset_waits_for_its_receiver():
    graph = version(1)
    message, root = pickle.dumps(graph), root_of(graph)
    del graph
    build_others()
    assert pickle.loads(message).num_nodes() == 1
    os.utime(root / ".lease", (0, 0))
    version(22)
    assert not root.exists()


def test_other_roots_stay(tmp_path):
    named = root_of(version(1, tmp_path / "cache/lightning_gnn/graphs-mine"))
    adopted = root_of(version(2, root_of(version(2))))
    assert root_of(version(2)) == adopted
    of_files = root_of(lg.build_dataset(shop_spec(tmp_path / "graphs")))
    build_others()
    assert [lg.Graph.open(root).num_edges() for root in (named, adopted)] == [1, 2]
    assert lg.Graph.open(of_files).num_nodes("n") == 40
