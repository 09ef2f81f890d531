"""Offsets past 2^31, in a dataset whose files are nearly all holes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lightning_gnn as lg
from lightning_gnn.builder.storage.output import Folder, _Rows
from tests.builder.graphs import build

EDGES = 2**31 + 10


@pytest.fixture
def graph(tmp_path):
    """Node 0 has all edges but the last two, which lead from nodes 3 and 4 to node 5."""
    nodes = "id,f\n" + "".join(f"{i},0.5\n" for i in range(6))
    folder = build(tmp_path, {"features": ["f"]}, nodes_csv=nodes).path
    manifest = json.loads((folder / "manifest.json").read_text())

    def replace(name, dtype, shape, tail):
        array = np.lib.format.open_memmap(folder / name, "w+", dtype, shape, version=(1, 0))
        array.reshape(-1)[-len(tail) :] = tail
        manifest["files"][name]["bytes"] = (folder / name).stat().st_size

    replace("edges/0/indptr.npy", np.int64, (7,), [0, *[EDGES - 2] * 5, EDGES])
    replace("edges/0/indices.npy", np.int32, (EDGES,), [3, 4])
    replace("edges/0/rows.npy", np.int64, (EDGES,), [EDGES - 1, EDGES - 2])
    replace("nodes/0/feature-0.npy", np.float32, (6, 1), [3, 4, 5])
    manifest["schema"]["edges"][0]["count"] = EDGES
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return lg.Graph.open(folder)


@pytest.mark.parametrize("sampler", [lg.NeighborSampler, lg.LaborSampler])
def test_edge_offsets(graph, sampler):
    data = lg.GraphDataModule(graph, lg.NodeTask(predict=[5]), sampler([5]))
    (block,) = next(iter(data.predict_dataloader())).blocks
    assert (block.src_ids.tolist(), block.edge_ids.tolist()) == ([5, 3, 4], [EDGES - 2, EDGES - 1])
    assert graph.original_edge_ids(block.edge_ids).tolist() == [EDGES - 1, EDGES - 2]
    assert [end.tolist() for end in graph.find_edges([EDGES - 1])] == [[4], [5]]
    assert graph.has_edges([4, 2], [5, 5]).tolist() == [True, False]


def test_draws_reach_all_of_a_hub(graph):
    data = lg.GraphDataModule(graph, lg.NodeTask(predict=[0]), lg.NeighborSampler([50]))
    ids = next(iter(data.predict_dataloader())).blocks[0].edge_ids
    assert len(ids.unique()) == 50 and ids.min() >= 0 and 2**30 < ids.max() < EDGES - 2


@pytest.mark.parametrize("on_disk", [False, True])
def test_feature_offsets(tmp_path, monkeypatch, on_disk):
    count, width = 2**19 + 3, 4096  # 2^31 numbers before the last rows
    rows = np.lib.format.open_memmap("x.npy", "w+", np.float32, (count, width))
    rows[-2:] = [[1], [2]]
    # The search for NaN would read 8 GB of holes.
    monkeypatch.setattr(torch.Tensor, "aminmax", lambda tensor: torch.aminmax(tensor[-2:]))
    x = lg.DiskStore("x.npy") if on_disk else torch.from_numpy(rows)
    graph = lg.Graph.from_tensors([[count - 1], [count - 2]], x=x)
    data = lg.GraphDataModule(graph, lg.NodeTask(predict=[count - 2]), lg.NeighborSampler([1]))
    batch = next(iter(data.predict_dataloader()))
    (block,), conv = batch.blocks, lg.nn.SAGEConv(width, 2)
    assert batch.x.tolist() == [[1] * width, [2] * width]
    lazy = lg.Column(torch.from_numpy(rows), batch.input_ids)
    torch.testing.assert_close(*(conv(block.inputs(h), block.adjacency) for h in (lazy, batch.x)))


def test_a_machine_writes_its_rows_past_the_offset(tmp_path):
    for rank, values in enumerate(([], [7, 8])):
        folder = Folder(tmp_path, SimpleNamespace(hosts=SimpleNamespace(rank=rank)), False)
        file = _Rows(folder, "a", np.dtype(np.int32), (), [0, EDGES - 2, EDGES])
        file.append(np.array(values))
        file.close()
    assert np.load("a.npy", mmap_mode="r")[EDGES - 3 :].tolist() == [0, 7, 8]
