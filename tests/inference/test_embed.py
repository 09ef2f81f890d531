from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import lightning_gnn as lg
from tests.helpers import GRAPHS, datamodule, loader_threads, predictor, shop_spec, trainer
from tests.inference.reference import SMALL, Own, embeddings, gnn, whole_pass, with_hub


def embed(model, data, path="out", **options):
    run = trainer(precision="64-true")
    return lg.embed(model, data, path, memory_limit=SMALL, trainer=run, **options)


@pytest.mark.parametrize("layer", ["sage", "gcn", "gat", "gin"])
@pytest.mark.parametrize("kind", GRAPHS)
def test_layers_in_turn_equal_a_whole_pass_and_no_block_exceeds_the_budget(kind, layer):
    graph, sizes = with_hub(kind), []
    model = gnn(graph, layer)
    model.layers[1].register_forward_pre_hook(
        lambda _, args: sizes.append(sum(len(edges.ids) for edges in args[0].edges.values()))
    )
    found = embeddings(embed(model, graph), graph)
    assert model.training and max(sizes) <= 40 + len(graph.schema.edges) and not loader_threads()
    assert_close(found, whole_pass(model, graph, 2))


def test_own_layers_equal_pyg_on_the_whole_graph():
    graph, model = with_hub("homogeneous"), Own()
    found = embeddings(embed(model, graph, layers=[model.first, model.second]), graph)
    assert_close(found, model.by_pyg(graph))
    with pytest.raises(lg.InputError, match="give its `layers`"):
        embed(model, graph)


def test_no_layers_out_edges_and_skipped_relations():
    graph = GRAPHS["heterogeneous"](direction="out")
    for hops in (0, 1):
        model = gnn(graph, "gcn", num_layers=hops)
        assert_close(embeddings(embed(model, graph), graph), whole_pass(model, graph, hops))
    data = datamodule(graph, [{"cites": 0, "*": -1}], 999, task=lg.NodeTask("paper"))
    (batch,) = data.predict_dataloader()
    found = embeddings(embed(model, data, node_types="paper"), graph)
    assert_close(found, {"paper": model(batch)["paper"]})


def test_a_newer_graph_keeps_each_nodes_row_and_gives_new_ones_the_mean(tmp_path):
    old = lg.build_dataset(shop_spec(tmp_path / "old"))
    new = lg.build_dataset(shop_spec(tmp_path / "new", shops=6), partitions=3)
    model = gnn(old, "sage", num_layers=0, featureless="sparse")
    before = embeddings(embed(model, old), old)["shop"]
    with pytest.warns(UserWarning, match="1 'shop' node.* have no learned embedding"):
        after = embeddings(embed(model, new), new)["shop"]
    after = after[new.internal_ids([*old.original_ids(range(5), "shop"), "s5"], "shop")]
    assert_close(after, torch.cat([before, before.mean(0, keepdim=True)]))


def test_a_failure_keeps_the_earlier_export_and_no_other_folder_is_touched():
    graph, model = with_hub("homogeneous"), Own()
    embed(model, graph, layers=[model.first])
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(ZeroDivisionError):
        embed(model, graph, layers=[model.first, lambda *_: 1 / 0])
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    inner = embed(model, graph, "out/inner", layers=[model.first])
    embed(model, graph, layers=[model.first])
    assert embeddings(inner, graph)
    Path("out/.lightning_gnn").unlink()
    with pytest.raises(lg.InputError, match="out has other files"):
        embed(model, graph, layers=[model.first])


def test_transforms_apply_and_the_trainer_is_given_back():
    def double(batch):
        batch.x = 2 * batch.x

    data = datamodule(graph := GRAPHS["homogeneous"](), [-1, -1], 200, after_fetch=double)
    (run := trainer()).fit(model := predictor(data), data)
    found = embeddings(lg.embed(model, data, "out", trainer=run), graph)
    assert_close(found["node"].float(), model.gnn(next(iter(data.predict_dataloader()))))
    assert (run.lightning_module, run.datamodule, model.trainer) == (model, data, run)
    model.on_train_start = lambda: lg.embed(model, data, "out")
    with pytest.raises(lg.InputError, match="A Trainer is running"):
        trainer().fit(model, data)


def test_type_names_stay_in_the_folder():
    graph = lg.Graph.from_tensors({("../a", "e", "_b"): [[0], [0]]})
    folder = embed(gnn(graph, "sage"), graph)
    assert sorted(p.parent.name for p in folder.glob("*/part-*")) == ["%2E.%2Fa", "%5Fb"]
