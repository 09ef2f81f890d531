"""Sampling by time and by weight, and the indexes that it goes through."""

import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_gnn as lg
from lightning_gnn.graph import edge_orders
from lightning_gnn.graph.derived import user_cache
from lightning_gnn.graph.storage import checksum
from lightning_gnn.graph.stores import BY_TIME, BY_WEIGHT
from lightning_gnn.sampling.message_graph import HiddenEdges
from tests.gpu import checks
from tests.helpers import batch_hash, datamodule, homogeneous, simple_spec, write_spec

EDGE = ("node", "edge", "node")


class Stars(lg.Task):
    """Seeds with given times, on a graph of which some edges are held out and some hidden."""

    supports_time = True

    def __init__(self, seeds, times, held_out=(), hidden=()):
        self.ids, self.times = np.asarray(seeds), np.asarray(times)
        self.held_out, self.hidden = np.asarray(held_out, int), np.asarray(hidden, int)

    def targets(self, graph):
        return ["node"]

    def seeds(self, graph, split):
        (relation,) = graph.schema.relations
        hidden = HiddenEdges({relation: graph.edge_stores[relation].positions_of(self.hidden)})

        class Hiding(lg.NodeSeeds):
            def take(self, step):
                seeds = super().take(step)
                return lg.Seeds(seeds.ids, hidden=hidden, times=seeds.times)

        messages = lg.MessageGraph(graph, {relation: self.held_out})
        return Hiding(graph, self.ids, times=self.times, messages=messages)


def drawn(graph, task, sampler):
    """Each seed's edge ids, and its degree."""
    data = datamodule(graph, batch_size=len(task.ids), task=task, sampler=sampler)
    (batch,) = data.val_dataloader()
    (block,) = batch.blocks
    by_row = block.edge_ids.split(block.adjacency.counts().tolist())
    rows = batch.outputs(torch.arange(len(by_row))).tolist()
    assert block.src_ids[block.edge_index[0]].equal(graph.find_edges(block.edge_ids)[0])
    return [by_row[row].tolist() for row in rows], block.adjacency.degrees()[1][rows].tolist()


@given(
    st.lists(st.sampled_from([0, 1, 5, 17, 40, 700]), min_size=1, max_size=4),
    st.sampled_from([-1, 1, 4, 30]),
    st.sampled_from(
        [
            {"temporal": "latest"},
            {"temporal": "uniform"},
            {"temporal": "uniform", "replace": True},
            {"temporal": "uniform", "weighted": True},
            {"weighted": True},
            {"weighted": True, "replace": True},
        ]
    ),
    st.sampled_from([(0, 0), (0.3, 0), (0, 0.2), (0.9, 0.5)]),
    st.booleans(),
)
def test_a_draw_is_that_of_a_graph_without_the_invisible_edges(
    degrees, fanout, options, shares, by_source
):
    rng = np.random.default_rng(sum(degrees))
    dst = np.repeat(np.arange(len(degrees)), degrees)
    src = rng.integers(60, size=len(dst))
    src, dst = np.append(src, 0), np.append(dst, 59)  # so that there is always an edge
    node_times = rng.integers(-4, 4, 60)
    times = node_times[src] if by_source else rng.integers(-4, 4, len(dst))  # with many ties
    weights = (rng.lognormal(0, 2, len(dst)) * (rng.random(len(dst)) > 0.2)).astype("f4")
    held_out, hidden = (np.flatnonzero(rng.random(len(dst) - 1) < share) for share in shares)
    left = np.setdiff1d(np.arange(len(dst)), [*held_out, *hidden])

    def graph_of(edges):
        timed = {"node_time": node_times} if by_source else {"edge_time": times[edges]}
        pairs = np.stack([src, dst])[:, edges]
        return lg.Graph.from_tensors(pairs, num_nodes=60, edge_weight=weights[edges], **timed)

    seeds = np.tile(np.arange(len(degrees)), 3)
    cutoffs = np.repeat([-(2**63), 1, 2**63 - 1], len(degrees))
    sampler = lg.NeighborSampler([fanout], **options)
    task = Stars(seeds, cutoffs, held_out, hidden)
    found, counts = drawn(graph_of(np.arange(len(dst))), task, sampler)
    expected, _ = drawn(graph_of(left), Stars(seeds, cutoffs), sampler)
    assert found == [left[edges].tolist() for edges in expected]

    for seed, cutoff, edges, degree in zip(seeds, cutoffs, found, counts):
        visible = left[dst[left] == seed]
        if sampler.temporal:
            visible = visible[times[visible] < cutoff]
        if sampler.weighted:
            visible = visible[weights[visible] > 0]
        assert degree == len(visible) and set(edges) <= set(visible)
        if sampler.replace and fanout > 0:
            assert len(edges) == fanout * (degree > 0)
        else:
            assert len(set(edges)) == len(edges) == (degree if fanout < 0 else min(degree, fanout))
        if sampler.temporal == "latest":
            newest_first = visible[np.lexsort([visible, src[visible], -times[visible]])]
            assert set(edges) == set(newest_first[: len(edges)])


def successive_chances(weights, count):
    chances = Counter()
    for picks in itertools.permutations(np.flatnonzero(weights), count):
        chance, left = 1.0, weights.astype(float)
        for pick in picks:
            chance *= left[pick] / left.sum()
            left[pick] = 0
        chances[tuple(sorted(picks))] += chance
    return chances


@pytest.mark.parametrize("temporal", [None, "uniform"])
@pytest.mark.parametrize(
    "weights",
    [[9, 1, 1, 0, 2, 5, 3], [9, 1e30, 1, 2, 3, 0, 1], [9, 1e20, 1e-20, 2e-20, 3e-20, 1, 0]],
)
def test_weights_of_any_size_are_drawn_one_after_another(weights, temporal):
    """Each star's first edge is hidden."""
    stars, weights = np.arange(4000), np.array(weights, "f4")
    pairs = np.stack([4000 + np.tile(np.arange(7), 4000), stars.repeat(7)])
    graph = lg.Graph.from_tensors(pairs, edge_weight=np.tile(weights, 4000), edge_time=pairs[0])
    sampler = lg.NeighborSampler([3], weighted=True, temporal=temporal)
    found, _ = drawn(graph, Stars(stars, stars * 0 + 9999, hidden=7 * stars), sampler)
    counts = Counter(tuple(sorted(edge % 7 for edge in edges)) for edges in found)
    chances = successive_chances(weights * (np.arange(7) > 0), 3)
    likely = {picks: chance for picks, chance in chances.items() if chance > 1e-9}
    assert counts.keys() <= likely.keys()
    expected = [4000 * chance for chance in likely.values()]
    assert scipy.stats.chisquare([counts[picks] for picks in likely], expected).pvalue > 0.001


@pytest.mark.parametrize("weighted", [False, True])
def test_a_hubs_past_is_drawn_fairly_at_each_cutoff(weighted):
    """100,000 edges at 50 times. The 3,000 cut-offs all fall between the same two of those."""
    rng = np.random.default_rng(0)
    steps = rng.integers(50, size=100_000)
    pairs = np.stack([rng.integers(1, 999, len(steps)), steps * 0])
    graph = lg.Graph.from_tensors(pairs, edge_time=steps * 10_000, edge_weight=steps % 3)
    task = Stars([0] * 3000, 297_001 + np.arange(3000), held_out=np.flatnonzero(steps == 7))
    found, _ = drawn(graph, task, lg.NeighborSampler([8], temporal="uniform", weighted=weighted))
    counts = np.bincount(steps[np.concatenate(found)], minlength=50)
    shares = np.bincount(steps, steps % 3 if weighted else None) * (np.arange(50) < 30)
    shares[7] = 0
    assert not counts[shares == 0].any()
    expected = shares[shares > 0] / shares.sum() * counts.sum()
    assert scipy.stats.chisquare(counts[shares > 0], expected).pvalue > 0.001


@given(st.lists(st.integers(0, 90), min_size=1, max_size=6), st.integers(1, 200), st.booleans())
def test_an_order_in_parts_equals_a_sort(degrees, part_edges, by_time):
    indptr = np.cumsum([0, *degrees], dtype=np.int32)
    values = np.random.default_rng(0).integers(9, size=indptr[-1]).astype("i8" if by_time else "f4")
    files = BY_TIME if by_time else BY_WEIGHT
    edges = edge_orders.OwnEdges(indptr, 0, np.zeros(len(values), np.int32), values)
    parts = list(edge_orders.order_in_parts(files, edges, part_edges, np.zeros))
    positions, keys = ([v for part in parts for v in part[name]] for name in files)
    dst = np.repeat(np.arange(len(degrees)), degrees)
    assert positions == np.lexsort([-np.arange(len(dst)), values, dst]).tolist()
    by_node = np.split(values[positions], indptr[1:-1])
    assert keys == np.concatenate(by_node if by_time else [v.cumsum() for v in by_node]).tolist()


def shop(folder, direction, timed):
    rng = np.random.default_rng(0)
    nodes = {"id": np.arange(40), "t": rng.integers(99, size=40), "y": np.arange(40) % 2}
    edges = {name: rng.integers(40, size=500) for name in "abtw"}
    spec = simple_spec(
        {"files": "nodes.parquet", "time": "t", "label": "y", "split": {"val": 5}},
        {
            "files": "edges.parquet",
            "weight": "w",
            "reverse": "back",
            **({"time": "t"} if timed else {}),
        },
    )
    spec["direction"] = direction
    return lg.build_dataset(write_spec(folder, spec, nodes_parquet=nodes, edges_parquet=edges))


def as_first_release(graph, folder):
    """A copy of the build without its indexes."""
    shutil.copytree(graph.path, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    indexes = [
        name for name in manifest["files"] if name.split("/")[-1][:-4] in BY_TIME + BY_WEIGHT
    ]
    assert len(indexes) == 8
    for name in indexes:
        del manifest["files"][name]
        (folder / name).unlink()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def hashes(graph):
    samplers = (
        lg.NeighborSampler([3, 2], temporal="uniform"),
        lg.NeighborSampler([3], weighted=True),
    )
    loaders = [datamodule(graph, sampler=sampler).train_dataloader() for sampler in samplers]
    return [batch_hash(batch) for loader in loaders for batch in loader]


@pytest.mark.parametrize(("direction", "timed"), [("in", True), ("out", False)])
def test_an_old_dataset_gets_its_indexes_once_and_is_not_changed(
    tmp_path, monkeypatch, direction, timed
):
    graph = shop(tmp_path, direction, timed)
    expected = hashes(graph)
    assert not (user_cache() / "derived").exists()
    old = as_first_release(graph, tmp_path / "old")
    before = {path: checksum(path) for path in old.rglob("*") if path.is_file()}
    assert hashes(lg.Graph.open(old)) == expected
    monkeypatch.setattr(edge_orders, "order_in_parts", None)
    assert hashes(lg.Graph.open(old)) == expected
    assert {path: checksum(path) for path in old.rglob("*") if path.is_file()} == before


def test_without_a_cache_the_indexes_are_in_memory_and_stale_ones_are_swept(tmp_path, monkeypatch):
    graph = shop(tmp_path, "in", True)
    hashes(lg.Graph.open(as_first_release(graph, tmp_path / "gone")))
    (stale,) = (user_cache() / "derived").iterdir()
    shutil.rmtree(tmp_path / "gone")
    other = as_first_release(shop(tmp_path / "other", "in", False), tmp_path / "old")
    expected = hashes(lg.Graph.open(other))
    assert not stale.exists()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "graph.yaml"))
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        assert hashes(lg.Graph.open(other)) == expected


@checks.interpreted
@pytest.mark.parametrize("case", ["isolated nodes", "a hub"])
def test_the_triton_twins(case):
    from lightning_gnn.kernels.device import open_device

    checks.check_orders(open_device(torch.device("cpu")), checks.DEGREES[case])


@checks.interpreted
@pytest.mark.parametrize("options", [{"temporal": "uniform"}, {"weighted": True}], ids=str)
def test_batches_are_the_same_on_the_device(options):
    graph = homogeneous(edge_weight=torch.arange(1200) % 3, edge_time=torch.arange(1200) % 50)
    task = lg.LinkTask(train=[40, 41], val=range(99, 190))
    sampler = lg.NeighborSampler([2, 2], **options)
    placement = lg.Placement("device", "device")
    checks.check_batches("cpu", graph, placement, sampler=sampler, task=task, batch_size=2)
