from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_gnn as lg
from lightning_gnn.graph.ownership import owner_bounds
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.buckets import bucket_by_owner
from tests.distributed import cooperative, scenarios
from tests.helpers import simple_spec, write_spec

pytestmark = pytest.mark.xdist_group("ranks")  # one worker, which launches them once


@pytest.fixture(params=[2, 3, 4])
def ranks(request, launch):
    return launch(cooperative.cooperative_ddp, request.param)


@pytest.mark.parametrize("case", cooperative.CASES)
def test_ranks_equal_one_process(single, ranks, case):
    scenarios.compare(ranks, single, case)


def test_the_cases_did_what_they_are_for(single):
    steps = single["skipped relations"]["gradients"]
    assert all(step["never.weight"] is None for step in steps)
    assert {step["inputs.tag.weight"] is None for step in steps} == {True, False}
    assert [len(single[case]["seeds"]) for case in ("max_steps", "early stopping")] == [6, 3]


def test_each_distinct_row_is_read_once(single, ranks):
    alone, _ = single["reads"]
    for step, rows in enumerate(alone):
        assert sorted(row for rank in ranks for row in rank["reads"][0][step]) == sorted(rows)
    by_rank = [{row for rows in rank["reads"][0] for row in rows} for rank in ranks]
    assert sum(map(len, by_rank)) == len(set.union(*by_rank))
    counts = [sum(map(len, rank["reads"][0])) for rank in ranks]
    for rank in ranks:
        logged = rank["reads"][1]
        assert logged["cooperation/rows_fetched"] == sum(map(len, alone))
        assert logged["cooperation/imbalance"] == pytest.approx(max(counts) / np.mean(counts))
        assert logged["cooperation/bytes_exchanged"] > 0


def test_a_gradient_returns_to_the_one_rank_that_needs_it(ranks):
    owned = set(ranks[0]["shapes"][0])
    uses = sum(node in owned for rank in ranks for node in rank["shapes"][1])
    assert [rank["shapes"][2] for rank in ranks] == pytest.approx([uses / len(ranks)] * len(ranks))


def test_half_precisions_run(ranks):
    assert np.isfinite([rank[p] for rank in ranks for p in ("bf16-mixed", "bf16-true")]).all()


def test_collectives_have_one_order_and_each_group_one_thread(ranks):
    logs = [rank["collectives"] for rank in ranks]
    assert set(Counter(group for group, _ in logs[0]).values()) == {1}
    assert ("default", "MainThread") in logs[0]
    assert {thread for _, thread in logs[0]} == {
        "MainThread",
        "lightning_gnn-routing",
        "lightning_gnn-watchdog",
    }
    assert all(log.keys() == logs[0].keys() for log in logs)
    for key in logs[0]:
        for calls in zip(*(log[key] for log in logs), strict=True):
            assert len({name for name, _ in calls}) == 1
            if calls[0][1]:
                sent, received = (np.array([sizes[side] for _, sizes in calls]) for side in (0, 1))
                assert (sent == received.T).all()
                assert not sent.diagonal().any()  # a rank's own rows and ids do not travel


def test_no_thread_or_group_is_left(ranks):
    for rank in ranks:
        assert not [name for name in rank["threads"] if name.startswith("lightning_gnn")]
        made, alive = rank["groups"]
        assert made > alive == 1


@pytest.mark.parametrize(
    ("fault", "parts"),
    [
        ("to_pyg", ["to_pyg() needs", "block.inputs(h)"]),
        ("no outputs", ["did not call `batch.outputs(h)`", "out = batch.outputs(h)"]),
        ("no inputs", ["did not call `batch.blocks[0].inputs(h)`", "conv(block.inputs(h)"]),
        ("shapes", ["out of bounds", "did not call `batch.blocks[0].inputs(h)`"]),
        ("loader", ["needs the GraphDataModule itself"]),
        ("second derivative", ["no second derivative"]),
        ("clock", ["as a number of batches"]),
    ],
)
def test_a_wrong_use_shows_its_fix(ranks, fault, parts):
    assert all(part in rank["faults"][fault] for rank in ranks for part in parts)


def test_ddps_own_options_are_refused():
    with pytest.raises(lg.InputError, match=r"cannot honour \['ddp_comm_hook', 'static_graph'\]"):
        lg.CooperativeDDPStrategy(ddp_comm_hook=print, static_graph=True)


@given(st.lists(st.integers(0, 99), unique=True), st.integers(0, 4), st.booleans())
def test_buckets_equal_a_stable_sort(ids, rank, by_hash):
    bounds = np.array([] if by_hash else [0, 10, 10, 50, 90, 100], np.int64)

    def bucket(ids):
        return bucket_by_owner(np.array(ids, np.int64), bounds, rank, 5, BufferPool())

    def owner(node):
        return int(bucket([node])[2].argmax()) if by_hash else sum(node >= bounds[1:])

    ordered, places, counts = bucket(ids)
    assert ordered.tolist() == sorted(ids, key=lambda node: (owner(node) != rank, owner(node)))
    assert ordered[places].tolist() == ids
    assert counts.tolist() == [sum(owner(node) == r for node in ids) for r in range(5)]


@pytest.mark.parametrize(
    ("order", "partitioner", "partitions", "followed"),
    [
        ("random", "range", 8, True),
        ("degree", "hash", 4, True),
        ("random", "hash", 6, False),
        ("random", "hash", 1, False),
        ("degree", "range", 4, False),
        ("seeds", "range", 4, False),
    ],
)
def test_ownership_follows_partitions_only_where_they_balance(
    tmp_path, order, partitioner, partitions, followed
):
    count, rng = 20_000, np.random.default_rng(0)
    degree = rng.integers(1, 20, count)
    dst = np.repeat(np.arange(count), np.sort(degree) if order == "degree" else degree)
    train = np.arange(count) < 5000 if order == "seeds" else rng.random(count) < 0.25
    spec = write_spec(
        tmp_path,
        simple_spec({"files": "nodes.parquet", "split": "s"}, {"files": "edges.parquet"}),
        nodes_parquet={"id": np.arange(count), "s": np.where(train, "train", "test")},
        edges_parquet={"a": rng.permutation(dst), "b": dst},
    )
    graph = lg.build_dataset(spec, partitions=partitions, partitioner=partitioner)
    bounds = owner_bounds(graph, 4)["n"]
    assert bool(len(bounds)) == followed
    for ids in (graph.find_edges(torch.arange(len(dst)))[1], graph.split("train")):
        counts = bucket_by_owner(ids.numpy(), bounds, 0, 4, BufferPool())[2]
        assert counts.max() < 1.1 * counts.mean()
