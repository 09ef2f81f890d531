"""When a build happens, and what it may disturb."""

import os
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lightning_gnn as lg
from lightning_gnn.builder import dataset
from lightning_gnn.builder.child_process import in_child
from lightning_gnn.builder.storage import staging
from tests.helpers import shop_spec
from tests.processes import run


def builds(root):
    return sorted(path.name for path in (root / "builds").iterdir())


def test_only_a_change_rebuilds(tmp_path):
    spec, root = shop_spec(tmp_path / "tables"), tmp_path / "root"
    first = lg.build_dataset(spec, root).path
    assert lg.build_dataset(spec, root).path == first
    moved = shutil.copytree(spec.parent, tmp_path / "moved")
    assert lg.build_dataset(moved, root).path == first

    nodes = moved / "nodes.csv"
    times = nodes.stat()
    nodes.write_text(nodes.read_text().replace("i1,1,", "i1,9,"))
    os.utime(nodes, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert lg.build_dataset(moved, root).node_features("n")["x"].max() == 9
    assert len(lg.build_dataset(moved, root, partitions=2).partitions("n")) == 3
    before = builds(root)
    assert (
        [lg.build_dataset(moved, root, partitions=2, force=True).path.name]
        == builds(root)
        != before
    )


def test_a_rebuild_keeps_the_build_that_is_in_use(tmp_path):
    root = tmp_path / "root"
    old = lg.build_dataset(shop_spec(tmp_path), root)
    assert lg.build_dataset(shop_spec(tmp_path, items=44), root).num_nodes("n") == 44
    assert lg.Graph.open(old.path).num_nodes("n") == 40
    del old
    lg.build_dataset(shop_spec(tmp_path, items=48), root)
    assert len(builds(root)) == 1


class Killed(lg.Partitioner):
    def assign(self, *_):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("step", ["flush", "seal", "point_to", None])
def test_a_kill_leaves_the_previous_build(tmp_path, monkeypatch, step):
    root = tmp_path / "root"
    first = lg.build_dataset(shop_spec(tmp_path), root).path
    spec = shop_spec(tmp_path, items=44)
    with monkeypatch.context() as patch, pytest.raises(lg.InputError, match="ended by SIGKILL"):
        if step:
            patch.setattr(staging, step, Killed().assign)
        lg.build_dataset(spec, root, partitioner=None if step else Killed())
    assert (lg.Graph.open(root).path, len(builds(root))) == (first, 2)
    assert len(list(root.glob("builds/*/manifest.json"))) == 1 + (step == "point_to")
    assert (lg.build_dataset(spec, root).num_nodes("n"), len(builds(root))) == (44, 1)


@pytest.mark.parametrize("room", [0, 200, 700, 2500])
def test_a_full_disk_leaves_the_previous_build(tmp_path, monkeypatch, room):
    def limited(work):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))  # bytes in one file
        return work()

    root = tmp_path / "root"
    first = lg.build_dataset(shop_spec(tmp_path), root).path
    monkeypatch.setattr(dataset, "in_child", lambda work: in_child(lambda: limited(work)))
    with pytest.raises(lg.InputError, match="Cannot build in .* File too large"):
        lg.build_dataset(shop_spec(tmp_path, items=44), root)
    assert (lg.Graph.open(root).num_nodes("n"), builds(root)) == (40, [first.name])


def test_nothing_of_the_users_is_removed(tmp_path):
    mine = tmp_path / "builds" / "mine" / "notes.txt"
    mine.parent.mkdir(parents=True)
    mine.write_text("keep")
    for items in (40, 44):
        lg.build_dataset(shop_spec(tmp_path, items=items), tmp_path)
    assert mine.read_text() == "keep"
    (tmp_path / "current-build.json").write_text("{}")
    with pytest.raises(lg.InputError, match="not written by lightning_gnn"):
        lg.build_dataset(tmp_path / "graph.yaml", tmp_path)


def test_a_damaged_build_is_made_again(tmp_path, caplog):
    spec = shop_spec(tmp_path)
    (lg.build_dataset(spec, "root").path / "edges/0/indptr.npy").unlink()
    assert lg.build_dataset(spec, "root").num_edges("e") == 40
    assert "damaged" in caplog.text


def test_racing_builds_make_one(tmp_path):
    spec = shop_spec(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: lg.build_dataset(spec, tmp_path / "root").path, range(4)))
    assert [path.name for path in paths] == builds(tmp_path / "root")


def test_training_on_a_build_loads_no_heavy_extra(tmp_path):
    lg.build_dataset(shop_spec(tmp_path), "root")
    code = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['hydra', 'pyarrow', 'dgl', 'torch_geometric']))\n"
        "import lightning as L, lightning_gnn as lg\n"
        "data = lg.GraphDataModule('root')\n"
        "L.Trainer(accelerator='cpu', max_epochs=1).fit(lg.NodePredictor(data.schema), data)"
    )
    run(sys.executable, "-c", code)
    assert list(tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt"))


def test_a_dataset_beside_its_spec_follows_it(tmp_path):
    lg.build_dataset(shop_spec(tmp_path), tmp_path, partitions=2)
    shop_spec(tmp_path, items=44)
    assert lg.GraphDataModule(tmp_path).graph.partitions("n")[2] == 44
