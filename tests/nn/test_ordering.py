"""Projecting before or after aggregating."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.features.column import Column
from lightning_gnn.nn import dense, layers, ordering
from lightning_gnn.sampling.adjacency import Adjacency
from tests.gpu import checks
from tests.helpers import WRITES, datamodule, heterogeneous, homogeneous, random_edges


def in_order(is_swapped, model, data, stored):
    """The outputs and all gradients. Unless `stored`, the inputs have one too."""
    batch, leaves = next(iter(data.val_dataloader())), list(model.parameters())
    if not stored:
        inputs = {name: rows.clone().requires_grad_() for name, rows in batch.x.items()}
        batch.x = {name: rows * 1 for name, rows in inputs.items()}
        leaves += inputs.values()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "_LARGE", 1)
        patch.setattr(layers, "projects_first", lambda *_, **__: is_swapped)
        patch.setattr(layers, "attends_first", lambda *_, **__: is_swapped)
        out = model(batch)["paper"]
        return out, *torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


@settings(max_examples=20)
@given(
    st.integers(0, 1000),
    st.sampled_from(["sage", "gcn", "gin", "gat"]),
    st.lists(st.integers(-1, 3), min_size=1, max_size=2),
    st.booleans(),
)
def test_both_orders_give_the_same(seed, layer, fanouts, stored):
    torch.manual_seed(seed)
    x = {"paper": torch.randn(90, 5).double(), "author": torch.randn(50, 3).double()}
    data = datamodule(heterogeneous(seed=seed, x=x), fanouts, node_features=[], prefetch=0)
    model = lg.nn.GNN(data.schema, layer, hidden_size=4, heads=2, num_layers=len(fanouts)).double()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    assert_close(in_order(True, model, data, stored), in_order(False, model, data, stored))


@checks.interpreted
@pytest.mark.parametrize("layer", ["gcn", "gat"])
def test_both_orders_give_the_same_with_the_triton_kernels(layer):
    x, seeds = {"paper": torch.randn(4, 5), "author": torch.randn(6, 3)}, {"paper": [0, 1]}
    graph = lg.Graph.from_tensors({WRITES: random_edges(6, 2, 9, None)}, x=x, val=seeds)
    model = lg.nn.GNN(graph.schema, layer, hidden_size=4, heads=2, num_layers=1)
    on_device = datamodule(graph, [2], 2, placement=lg.Placement("mapped", "device"))
    expected = in_order(False, model, datamodule(graph, [2], 2), True)
    assert_close(in_order(True, model, on_device, True), expected, rtol=1e-4, atol=1e-4)


def block(num_src, num_dst, edges):
    return Adjacency.of_edge_index(random_edges(num_src, num_dst, edges, None), num_src, num_dst)


def test_the_choice_follows_the_shapes():
    def swaps(out_size, adjacency, src=None):
        src = torch.empty(adjacency.num_src, 512) if src is None else src
        return ordering.projects_first(dense.Linear(512, out_size), src, adjacency)

    tree, whole = block(5000, 500, 5000), block(2000, 2000, 20_000)
    assert swaps(16, whole) and not swaps(512, whole)
    assert swaps(2, tree) and not swaps(64, tree)
    assert not swaps(2, block(20, 20, 50))
    assert not swaps(16, replace(whole, carry={}))
    with torch.autocast("cpu"):
        assert not swaps(16, whole)
    with torch.no_grad():  # without the weights' gradient, products cost half as much
        assert swaps(6, tree)
    assert not swaps(6, tree)

    def unread(adjacency):
        return Column(torch.empty(5000, 512), torch.arange(adjacency.num_src))

    assert swaps(16, whole, unread(whole)) and not swaps(2, tree, unread(tree))


def test_attention_between_two_types_comes_first_where_sources_are_many():
    conv = lg.nn.GATConv((16, 8), 128, heads=2)
    assert conv._attends_first(torch.empty(500, 16), block(500, 50, 500))
    assert not conv._attends_first(torch.empty(50, 16), block(50, 500, 500))
    assert not conv._attends_first(torch.empty(500, 16), replace(block(500, 50, 500), carry={}))


@pytest.mark.parametrize("layer", ["sage", "gcn", "gin", "gat"])
def test_hooks_see_what_they_saw(layer, monkeypatch):
    graph = homogeneous(x=torch.randn(200, 4 if layer == "gat" else 512), val=200, train=0)
    model, seen = lg.nn.GNN(graph.schema, layer, hidden_size=8, heads=1, num_layers=1), []
    batch = next(iter(datamodule(graph, [-1], 200).val_dataloader()))
    conv = model.layers[0].conv.layers[0]
    times_weight = ordering.times_weight
    for module in (layers, ordering):
        monkeypatch.setattr(module, "times_weight", lambda *a: seen.append(0) or times_weight(*a))
    swapped = model(batch)
    assert seen
    seen.clear()
    for child in conv.children():
        child.register_forward_hook(lambda module, *_: seen.append(module))
    assert_close(model(batch), swapped, rtol=1e-4, atol=1e-4)
    assert set(seen) == set(conv.children())
