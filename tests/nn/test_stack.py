"""`GNN` with the user's layers and activations."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.nn import dense
from tests.helpers import GRAPHS, datamodule, homogeneous, trainer, typed


def first_batch(graph):
    return next(iter(datamodule(graph).train_dataloader()))


def test_a_factory_of_pygs_layers_equals_the_loop_by_hand():
    batch = first_batch(homogeneous())
    gnn = lg.nn.GNN(batch.graph.schema, partial(pyg.SAGEConv, aggr="max"), hidden_size=4)
    first, second = (m for m in gnn.modules() if isinstance(m, pyg.SAGEConv))
    h = first(batch.blocks[0].inputs(batch.x), batch.blocks[0].edge_index).relu()
    assert_close(gnn(batch), second(batch.blocks[1].inputs(h), batch.blocks[1].edge_index))
    assert not gnn.lazy_features


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_factory_of_our_layers_equals_their_name_also_inside_a_wrapper(kind):
    class Wrapped(torch.nn.Module):
        def __init__(self, in_size, out_size):
            super().__init__()
            self.conv = lg.nn.GCNConv(in_size, out_size)

        def forward(self, h, edge_index):
            return self.conv(h, edge_index)

    batch, results = first_batch(GRAPHS[kind]()), []
    for layer in ("gcn", lg.nn.GCNConv, Wrapped):
        torch.manual_seed(0)
        results.append(lg.nn.GNN(batch.graph.schema, layer, hidden_size=4)(batch))
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_a_layer_may_keep_its_output_for_the_backward_pass():
    class Squashed(pyg.SAGEConv):
        def forward(self, h, edge_index):
            return super().forward(h, edge_index).tanh()

    batch = first_batch(homogeneous())
    gnn = lg.nn.GNN(batch.graph.schema, Squashed, hidden_size=4)
    gnn(batch).sum().backward()
    assert all(weight.grad is not None for weight in gnn.parameters())


@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("layer", ["sage", "gcn", "gin"])
@pytest.mark.parametrize("norm", [False, True])
def test_a_hook_sees_an_activation_that_is_otherwise_fused(kind, layer, norm, monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 0)
    batch = first_batch(GRAPHS[kind]())
    fused = lg.nn.GNN(batch.graph.schema, layer, hidden_size=8, layer_norm=norm)
    hooked, seen = copy.deepcopy(fused), []
    relus = [module for module in hooked.modules() if isinstance(module, torch.nn.ReLU)]
    for module in relus:
        module.register_forward_hook(lambda module, h, out: seen.append((module, h[0], out)))
    for gnn in (fused, hooked):
        sum(rows.square().sum() for rows in typed(gnn(batch), "_").values()).backward()
    assert {module for module, _, _ in seen} == set(relus) and relus
    assert all(out.equal(h.relu()) for _, h, out in seen) and any((h < 0).any() for _, h, _ in seen)
    assert_close([w.grad for w in hooked.parameters()], [w.grad for w in fused.parameters()])


def test_an_activation_can_be_replaced_and_a_layers_hook_sees_no_activation():
    batch = first_batch(homogeneous())
    gnn = lg.nn.GNN(batch.graph.schema, hidden_size=4)
    first, second = (m for m in gnn.modules() if isinstance(m, lg.nn.SAGEConv))
    h = first(batch.blocks[0].inputs(batch.x), batch.blocks[0].edge_index)
    outputs = []
    with first.register_forward_hook(lambda _, __, out: outputs.append(out)):
        gnn(batch)
    assert_close(outputs, [h])
    gnn.activations[0] = torch.nn.Tanh()
    assert_close(gnn(batch), second(batch.blocks[1].inputs(h.tanh()), batch.blocks[1].edge_index))


def test_a_model_that_the_first_release_pickled_gets_its_activations():
    batch = first_batch(homogeneous())
    gnn = lg.nn.GNN(batch.graph.schema, "gin", hidden_size=4)
    expected = gnn(batch)
    del gnn.activations
    for conv in [module for module in gnn.modules() if isinstance(module, lg.nn.GINConv)]:
        del conv.activation
    assert_close(pickle.loads(pickle.dumps(gnn))(batch), expected)


def test_a_checkpoint_holds_no_factory_and_asks_for_it():
    data = datamodule(homogeneous())
    model, run = lg.NodePredictor(data.schema, pyg.GraphConv, hidden_size=4), trainer()
    run.fit(model, data)
    run.save_checkpoint("model.ckpt")
    with pytest.raises(lg.InputError, match="Give it again"):
        lg.NodePredictor.load_from_checkpoint("model.ckpt", weights_only=True)
    again = lg.NodePredictor.load_from_checkpoint("model.ckpt", layer=pyg.GraphConv)
    assert_close(again.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", GRAPHS)
def test_embed_with_pygs_layers_equals_a_whole_pass(kind):
    import pyarrow.parquet as pq

    from tests.inference.reference import SMALL, whole_pass, with_hub

    graph = with_hub(kind)
    gnn = lg.nn.GNN(graph.schema, partial(pyg.SAGEConv, aggr="max"), hidden_size=4)
    name = graph.schema.relations[0][2]
    folder = lg.embed(gnn, graph, "out", node_types=name, memory_limit=SMALL)
    rows = torch.tensor(pq.read_table(folder).sort_by("id")["embedding"].to_pylist())
    assert_close(rows, whole_pass(gnn, graph, 2)[name])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (partial(pyg.GATConv, heads=2), "must divide out_size"),
        (pyg.SAGEConv(2, 2), "must make modules"),
        (lambda *sizes: sizes, "must give a module"),
    ],
)
def test_a_bad_factory_is_named(layer, message):
    batch = first_batch(homogeneous())
    with pytest.raises(lg.InputError, match=message):
        lg.nn.GNN(batch.graph.schema, layer, hidden_size=4)(batch)
