"""A precomputed outermost hop, against a fan-out of -1 on that hop."""

import copy
import pickle

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.cli.main import main
from lightning_gnn.cli.precompute_advice import precompute_advice
from lightning_gnn.features.cache import CachedStore
from lightning_gnn.features.disk import DiskStore
from lightning_gnn.graph import aggregates
from tests.gpu import checks
from tests.helpers import (
    datamodule,
    heterogeneous,
    homogeneous,
    predictor,
    random_edges,
    shop_spec,
    simple_spec,
    trainer,
    write_spec,
)

LAYERS = ["sage", "gcn", "gin"]


def precomputing(graph, fanouts=(3, 2), **options):
    return datamodule(graph, sampler=lg.NeighborSampler(fanouts, precompute=True), **options)


def first(data):
    return next(iter(data.val_dataloader()))


def model_for(graph, layer="sage", **options):
    options = {"hidden_size": 4, "featureless": "constant", **options}
    return lg.nn.GNN(graph.schema, layer, **options)


def results(model, batch):
    out = model(batch)
    out = torch.cat(list(out.values())) if isinstance(out, dict) else out
    return out, *torch.autograd.grad(out.sin().sum(), model.parameters(), materialize_grads=True)


def assert_exact(graph, layer="sage", data=None, **options):
    model = model_for(graph, layer)
    batch = first(data or precomputing(graph, **options))
    expected = results(model, first(datamodule(graph, [3, -1])))
    assert_close(results(model, batch), expected, rtol=1e-4, atol=1e-4)
    return batch


def built(folder, dtype="float32"):
    rows = torch.randn(60, 2, 3, generator=torch.Generator().manual_seed(0))
    nodes = {"id": range(60), "f": rows[:, 0].tolist(), "g": rows[:, 1].tolist()}
    nodes |= {"y": [0, 1] * 30, "split": ["train", "val", "test"] * 20}
    a, b = random_edges(60, 50, 400, torch.Generator().manual_seed(0)).tolist()
    node = {"files": "nodes.parquet", "features": {"x": ["f"], "other": ["g"]}, "dtype": dtype}
    spec = simple_spec(node | {"label": "y", "split": "split"}, {"files": "edges.parquet"})
    path = write_spec(folder, spec, nodes_parquet=nodes, edges_parquet={"a": a, "b": b})
    return lg.build_dataset(path, folder / "root", progress=False)


def kept(folder):
    return sorted(path.parent.name for path in folder.glob("root/derived/*/*/rows.npy"))


@settings(max_examples=25)
@given(
    st.integers(0, 10**6),
    st.sampled_from(LAYERS),
    st.sampled_from(["in", "out"]),
    st.sampled_from([lg.NeighborSampler, lg.LaborSampler]),
    st.lists(st.integers(0, 3), max_size=2),
    st.sets(st.sampled_from(["aa", "ab", "ba", "bb"]), max_size=2),
    st.sampled_from([1, 700, 1 << 20]),
)
def test_it_equals_all_neighbours(seed, layer, direction, sampler, inner, skipped, chunk_bytes):
    """With self-loops, parallel edges, isolated nodes, a featureless type and hubs in pieces."""
    g = torch.Generator().manual_seed(seed)
    counts = {"a": 12, "b": 5}
    edges = {
        (s, s + d, d): random_edges(counts[s], counts[d] - 1, (seed >> i) % 40, g)
        for i, (s, d) in enumerate(["aa", "ab", "ba", "bb"])
    }
    x, seeds = {"a": torch.randn(12, 2, 3, generator=g).double()}, {"a": [0, 11, 3, 3]}
    graph = lg.Graph.from_tensors(
        edges, num_nodes=counts, x=x, train=seeds, val=seeds, direction=direction
    )
    model = model_for(graph, layer, num_layers=len(inner) + 1).double()
    last = dict.fromkeys(skipped, 0)
    whole = datamodule(graph, sampler=sampler([*inner, last | {"*": -1}]), prefetch=0)
    ours = sampler([*inner, last | {"*": 1}], precompute=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aggregates, "_CHUNK_BYTES", chunk_bytes)
        found = results(model, first(datamodule(graph, sampler=ours, prefetch=0)))
    assert_close(found, results(model, first(whole)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "conv",
    [lg.nn.SAGEConv(6, 4, "sum"), lg.nn.GCNConv((6, 6), 4), lg.nn.GCNConv(6, 4)],
    ids=["sum", "bipartite", "gcn"],
)
def test_a_loop_of_ones_own(conv):
    graph = homogeneous()
    ours, whole = first(precomputing(graph, [2])), first(datamodule(graph, [-1]))
    expected = conv(whole.blocks[0].inputs(whole.x), whole.blocks[0].adjacency)
    for batch in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(conv(batch.blocks[0].inputs(batch.x), batch.blocks[0].adjacency), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_it_is_made_once_and_kept_with_the_dataset(tmp_path, monkeypatch, dtype):
    graph = built(tmp_path, dtype)
    assert_exact(graph)
    assert_exact(graph, "gcn")
    assert kept(tmp_path) == ["aggregate-0-mean", "aggregate-0-renormalized"]
    monkeypatch.setattr(aggregates, "_fill", lambda *_: pytest.fail("made again"))
    assert_exact(lg.Graph.open(tmp_path / "root").with_features({"more": torch.ones(60)}), "gin")


class Squares(lg.FeatureStore):
    def read(self, ids):
        return (ids[:, None].expand(-1, 3) / 30).square().half()


def test_only_the_builds_own_features_are_kept_under_its_name(tmp_path):
    graph = built(tmp_path)
    columns = graph.node_features().columns
    others = [torch.randn(60, 3), Squares((60, 3), torch.float16), columns["other"]]
    for other in [*others, columns["x"].to(torch.float16)]:
        assert_exact(graph.with_features({"x": other}).with_features({"more": torch.ones(60)}))
    graph.node_features()["x"].mul_(2)  # in this process's own pages
    data = precomputing(graph)
    assert_exact(graph, data=data)
    assert kept(tmp_path) == []
    assert not list((tmp_path / "cache").rglob("*.npy"))
    graph.node_features()["x"].mul_(2)
    with pytest.raises(lg.InputError, match="edited since"):
        first(data)


def aggregate_columns(batch):
    return batch.blocks[0].adjacency.precomputed.columns


def test_a_plain_loop_reads_it_through_the_hosts_tiers(tmp_path):
    graph = built(tmp_path)
    data = precomputing(graph, placement=lg.Placement(features="disk", cpu_cache_bytes=1000))
    column = aggregate_columns(assert_exact(graph, "gcn", data))["renormalized"]
    assert isinstance(column.storage, DiskStore)
    column = aggregate_columns(first(data))["renormalized"]
    assert isinstance(column.storage, CachedStore) and not column.is_lazy
    assert_exact(graph, "gcn", data)


@checks.interpreted
@pytest.mark.parametrize(
    ("placement", "summary"),
    [
        (lg.Placement("device", "device"), "features (2.16 KB) on the device"),
        (lg.Placement("mapped", "pinned", cache_bytes=1500), "features (2.16 KB) pinned, cache"),
        (lg.Placement("mapped", "disk", cache_bytes=600), "2.16 KB of features on disk"),
    ],
    ids=["device", "pinned", "disk"],
)
def test_the_devices_tiers(tmp_path, placement, summary):
    graph = built(tmp_path)
    data = precomputing(graph, placement=placement, prefetch=0)
    for _ in range(2):  # staged, and then placed
        assert_exact(graph, "gcn", data)
    assert summary in data.placement_summary


@pytest.mark.parametrize(
    "options", [{"num_workers": 1, "before_fetch": lambda b: b.x and None}, {"num_workers": 1}]
)
def test_workers_and_transforms_that_only_look(options):
    graph = heterogeneous()
    data = precomputing(graph, **options, after_fetch=lambda batch: batch.x and None)
    for _ in range(2):
        assert_exact(graph, "gcn", data)


def test_a_trainer_prefetches_and_exports(tmp_path):
    graph, seen = homogeneous(), []

    class Look(lg.NodePredictor):
        def on_train_batch_start(self, batch, _):
            seen.append({kind: c.is_lazy for kind, c in aggregate_columns(batch).items()})

    found = []
    for make, data in [(Look, precomputing(graph)), (lg.NodePredictor, datamodule(graph, [3, -1]))]:
        torch.manual_seed(0)
        model = make(graph.schema, "gcn", hidden_size=4)
        trainer(precision="64-true").fit(model, data)
        tables = [
            pq.read_table(run(model.float(), data, run.__name__)) for run in (lg.embed, lg.predict)
        ]
        found.append([model.state_dict(), *(torch.tensor(t[-1].to_pylist()) for t in tables)])
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert seen == [{"renormalized": False}] * 7


def test_a_built_feature_that_numpy_has_rescaled_is_aggregated_as_it_is_now(tmp_path):
    graph = lg.build_dataset(shop_spec(tmp_path))
    graph.node_features("n")["x"].numpy()[:] *= 3
    gnn = lg.nn.GNN(graph.schema, hidden_size=4, featureless="constant")
    samplers = (lg.NeighborSampler([-1, -1], precompute=each) for each in (True, False))
    assert_close(
        *(gnn(next(iter(datamodule(graph, sampler=s).val_dataloader()))) for s in samplers)
    )


def test_settings_that_would_leak_or_differ_are_refused():
    class Choosy(lg.NeighborSampler):
        def sample_hop(self, *args):
            return super().sample_hop(*args)

    class AllAtOnce(lg.NeighborSampler):
        def sample_relations(self, *args):
            return super().sample_relations(*args)

    with pytest.raises(lg.InputError, match="AllAtOnce.sample_relations would not choose"):
        AllAtOnce([2], precompute=True)
    with pytest.raises(lg.InputError, match="show the future"):
        lg.NeighborSampler([2], temporal="latest", precompute=True)
    with pytest.raises(lg.InputError, match=r"fanouts=\[\] has none"):
        lg.LaborSampler([], precompute=True)
    with pytest.raises(lg.InputError, match="Choosy.sample_hop would not choose"):
        Choosy([2], precompute=True)
    with pytest.raises(lg.InputError, match="holds out some"):
        precomputing(homogeneous(), task=lg.LinkTask()).train_dataloader()
    hiding = lg.LinkTask(train=range(100), val=[], test=[], hold_out=False)
    with pytest.raises(lg.InputError, match="hides some"):
        next(iter(precomputing(homogeneous(), task=hiding).train_dataloader()))

    weighted = lg.NeighborSampler([2], weighted=True, precompute=True)
    with pytest.raises(lg.InputError, match="weight 0"):
        datamodule(homogeneous(edge_weight=torch.arange(1200.0)), sampler=weighted)
    graph = homogeneous(edge_weight=torch.arange(1200.0) + 1)
    model, whole = model_for(graph, num_layers=1), lg.NeighborSampler([-1], weighted=True)
    assert_close(*(model(first(datamodule(graph, sampler=each))) for each in (weighted, whole)))


@pytest.mark.parametrize(
    ("options", "early", "late"),
    [
        ({"layer": "gat"}, "GATConv needs", "no edges"),
        ({"layer": pyg.SAGEConv}, "torch_geometric.*SAGEConv needs", "no edges"),
        ({"input_dropout": 0.5}, "input_dropout=0.5", "rows of '.*' are not"),
        ({"featureless": "embedding"}, "'tag'.* have learned ones", "'tag' are learned"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ignores the edge features")
def test_models_that_need_edges_or_change_inputs_are_refused(options, early, late):
    data = precomputing(heterogeneous())
    model = predictor(data, **{"featureless": "constant", **options})
    with pytest.raises(lg.InputError, match=late):
        model.gnn(first(data))
    with pytest.raises(lg.InputError, match=early):
        trainer().fit(model, data)


def test_learned_inputs_of_skipped_relations_and_dropout_in_training_alone_are_accepted():
    sampler = lg.NeighborSampler([2, {"tags": 0, "*": 2}], precompute=True)
    data = datamodule(heterogeneous(), eval_sampler=sampler)
    trainer(max_steps=1).fit(predictor(data, input_dropout=0.5), data)


def replace_x(batch):
    batch.x = batch.x * 2


def edit_x(batch):
    batch.x[-1, 0] = 9


def edit_through_numpy(batch):
    batch.x.numpy()[-1, 0] = 9


@pytest.mark.parametrize("transform", [replace_x, edit_x, edit_through_numpy])
@pytest.mark.parametrize("where", ["before_fetch", "after_fetch", "worker"])
def test_changed_inputs_are_refused(transform, where):
    options = {"before_fetch": transform, "num_workers": 1}
    data = precomputing(homogeneous(), **options if where == "worker" else {where: transform})
    with pytest.raises(lg.InputError, match="replaced or edited"):
        model_for(data.graph)(first(data))


def test_a_model_that_changes_its_inputs_is_refused():
    conv, data = lg.nn.SAGEConv(6, 4), precomputing(homogeneous(), prefetch=0)
    with torch.inference_mode():
        batch = first(data)
        block = batch.blocks[0]
        conv(block.inputs(batch.x.clone()), block.adjacency)
        with pytest.raises(lg.InputError, match="dropped out"):
            conv(block.inputs(F.dropout(batch.x)), block.adjacency)
        with pytest.raises(lg.InputError, match="replaced or edited"):
            conv(block.inputs(batch.x.relu_()), block.adjacency)


def test_the_block_has_no_edges_to_show():
    batch = first(precomputing(homogeneous(), edge_features=["x"]))
    block = batch.blocks[0]
    for name in ("edge_index", "edge_ids", "edge_features", "edge_times", "edge_weights"):
        with pytest.raises(lg.InputError, match="aggregates and no edges"):
            getattr(block, name)
    for call in (batch.to_pyg, block.adjacency.edge_index):
        with pytest.raises(lg.InputError, match="aggregates and no edges"):
            call()
    assert "precomputed" in repr(batch)
    assert torch.equal(block.src_ids, batch.blocks[1].src_ids)


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_a_checkpoint_without_the_key_resumes_with_or_without_it(tmp_path):
    assert repr(lg.NeighborSampler([2])) == (
        "NeighborSampler(fanouts=[2], weighted=False, num_hops=1, replace=False, temporal=None)"
    )
    assert "precompute=True" in repr(lg.LaborSampler([2], precompute=True))
    line = ["fit", f"data.source={shop_spec(tmp_path)}", "data.root=root", "output_dir=run"]
    main([*line, "model.hidden_size=4", "model.featureless=constant", "trainer.max_epochs=1"])
    old = torch.load("run/checkpoints/last.ckpt")
    del old["lightning_gnn_config"]["sampler"]["precompute"]
    torch.save(old, "old.ckpt")
    for more, count in (([], 0), (["sampler.precompute=true"], 2)):
        main(["fit", "ckpt_path=old.ckpt", f"output_dir=run{count}", "trainer.max_epochs=2", *more])
        assert len(kept(tmp_path)) == count


def test_bench_suggests_it_only_where_it_pays_and_is_accepted():
    def advice(fanouts, layer="sage", **options):
        data = datamodule(homogeneous(1000, 10_000), fanouts, **options)
        return precompute_advice(data, predictor(data, layer), next(iter(data.train_dataloader())))

    assert "sampler.precompute=true" in advice([3, 10])
    assert advice([3, 1]) is advice([3, 10], "gat") is advice([3, 10], task=lg.LinkTask()) is None
