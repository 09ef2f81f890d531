from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import lightning_gnn as lg
from tests.helpers import GRAPHS, WRITES, datamodule, heterogeneous, homogeneous, shop_spec, typed


def check_batch(graph, batch, fanouts, replace=False):
    nodes, relations = graph.schema.node_types, graph.schema.relations
    assert len(batch.blocks) == len(fanouts)
    levels = [batch.input_ids]
    for block, fanout in zip(batch.blocks, reversed(fanouts)):
        src, dst = typed(block.src_ids, nodes), typed(block.dst_ids, nodes)
        levels += [src, dst]
        for name in nodes:
            assert torch.equal(src[name][: len(dst[name])], dst[name])
            assert len(src[name].unique()) == len(src[name])
            for key, stored in graph.node_features(name).items():
                assert torch.equal(typed(block.src_features, nodes)[name][key], stored[src[name]])
                assert torch.equal(typed(block.dst_features, nodes)[name][key], stored[dst[name]])
        for r in relations:
            index, ids = typed(block.edge_index, relations)[r], typed(block.edge_ids, relations)[r]
            assert index.dtype == ids.dtype == torch.int64
            ends = torch.stack([src[r[0]][index[0]], dst[r[2]][index[1]]])
            assert torch.equal(torch.stack(graph.find_edges(ids, r)), ends)
            for key, stored in graph.edge_features(r).items():
                assert torch.equal(typed(block.edge_features, relations)[r][key], stored[ids])
            heads = graph.find_edges(range(graph.num_edges(r)), r)[1]
            degree = heads.bincount(minlength=graph.num_nodes(r[2]))[dst[r[2]]]
            k = fanout.get(r[1], fanout.get("*")) if isinstance(fanout, dict) else fanout
            due = degree if k < 0 else k * (degree > 0) if replace else degree.clamp(max=k)
            assert torch.equal(index[1].bincount(minlength=len(due)), due)
            assert replace or len(ids.unique()) == len(ids)
    levels.append(batch.output_ids)
    for outer, inner in zip(levels[::2], levels[1::2]):
        for name in nodes:
            assert torch.equal(typed(outer, nodes)[name], typed(inner, nodes)[name])
    for name, x in typed(batch.x, nodes).items():
        assert torch.equal(x, graph.node_features(name)["x"][typed(batch.input_ids, nodes)[name]])
    for name, seeds in typed(batch.seeds, nodes).items():
        assert torch.equal(typed(batch.y, nodes)[name], graph.labels(name)[seeds])


@given(
    st.sampled_from(list(GRAPHS)),
    st.lists(st.integers(-1, 5), max_size=3),
    st.booleans(),
    st.integers(1, 60),
    st.integers(0, 99),
    st.sampled_from([(), ("x",)]),
)
def test_blocks_agree_with_the_graph(kind, fanouts, replace, batch_size, seed, prefetched):
    graph = GRAPHS[kind](seed=seed)
    options = {"node_features": prefetched, "edge_features": prefetched, "replace": replace}
    batches = list(datamodule(graph, fanouts, batch_size, seed=seed, **options).train_dataloader())
    for batch in (batches[0], batches[-1]):
        check_batch(graph, batch, fanouts, replace)


def test_fanouts_by_relation():
    graph, fanouts = heterogeneous(), [{"cites": 1, "writes": -1, "*": 0}, {"tags": 0, "*": 2}]
    for batch in datamodule(graph, fanouts).train_dataloader():
        check_batch(graph, batch, fanouts)


def test_a_stored_graph(tmp_path):
    graph = lg.build_dataset(shop_spec(tmp_path), "root", partitions=3)
    for batch in datamodule(graph, [2, 3]).train_dataloader():
        check_batch(graph, batch, [2, 3])


def test_draws_are_uniform_over_epochs_and_differ_between_hops():
    star = torch.stack([torch.arange(1, 21), torch.zeros(20).long()])
    loader = datamodule(
        lg.Graph.from_tensors(star, train=[0]), [1, 1], prefetch=0
    ).train_dataloader()
    draws = torch.stack(
        [torch.cat([b.edge_ids for b in next(iter(loader)).blocks]) for _ in range(2000)]
    )
    assert chisquare(draws[:, 1].bincount()).pvalue > 0.001
    assert chisquare(((draws[:, 0] - draws[:, 1]) % 20).bincount()).pvalue > 0.001


def test_a_nodes_evaluation_draws_depend_on_no_batch_size():
    def edges(batch_size):
        found = {}
        for batch in datamodule(homogeneous(), eval_batch_size=batch_size).test_dataloader():
            for hop, block in enumerate(batch.blocks):
                for node, (a, b) in zip(block.dst_ids.tolist(), pairwise(block.adjacency.indptr)):
                    ids = block.edge_ids[a:b].tolist()
                    assert found.setdefault((hop, node), ids) == ids
        return found

    assert edges(1) == edges(7) == edges(100)


def test_isolated_and_repeated_seeds_stay_aligned():
    graph, seeds = homogeneous(), [199, 3, 199, 195, 3]
    data = datamodule(graph, task=lg.NodeTask(train=seeds), shuffle=False)
    batch = next(iter(data.train_dataloader()))
    assert batch.outputs(batch.blocks[-1].dst_ids).tolist() == batch.seeds.tolist() == seeds
    assert torch.equal(batch.y, graph.labels()[seeds])
    assert lg.nn.GNN(graph.schema)(batch).isfinite().all()


@pytest.mark.parametrize(
    ("fanouts", "message"),
    [
        (10, "must be a list"),
        ([5, -2], r"fanouts\[1\] must be an integer of at least -1, not -2"),
        ([1.5], "must be an integer"),
        ([{"cite": 1}], "Did you mean 'cites'"),
        ([{WRITES: 1}], r"leaves out 5 relation\(s\)"),
    ],
)
def test_bad_fanouts(fanouts, message):
    with pytest.raises(lg.InputError, match=message):
        datamodule(heterogeneous(), fanouts)
