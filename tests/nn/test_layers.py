import copy

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_gnn as lg
from lightning_gnn.features.column import Column
from lightning_gnn.kernels.cpu import aggregate as kernels
from lightning_gnn.nn import aggregation, attention, dense
from lightning_gnn.nn.aggregation import aggregate, bag_sums
from lightning_gnn.sampling.adjacency import Adjacency
from tests.helpers import GRAPHS, WRITES, datamodule, homogeneous, random_edges, typed

LAYERS = ["sage", "gcn", "gat", "gin"]


def first_batch(graph, fanouts, **options):
    return next(iter(datamodule(graph, fanouts, **options).val_dataloader()))


def gradients(out, *inputs):
    weights = torch.arange(out.numel(), dtype=out.dtype).reshape(out.shape).cos()
    return out, *torch.autograd.grad((out * weights).sum(), inputs, retain_graph=True)


@given(st.integers(1, 9), st.integers(0, 40), st.integers(1, 20), st.booleans(), st.booleans())
def test_aggregation_equals_a_dense_product(num_dst, edges, width, weighted, threaded):
    adjacency = Adjacency.of_edge_index(random_edges(12, num_dst, edges, None), 12, num_dst)
    leaf = torch.randn(12, width, dtype=torch.float64, requires_grad=True)
    h, scale = leaf * 2, torch.rand(num_dst).double()
    weights = torch.rand(edges).double() if weighted else None
    ends = (adjacency.destinations(), adjacency.indices.long())
    values = weights if weighted else torch.ones(edges).double()
    matrix = torch.zeros(num_dst, 12).double().index_put(ends, values, accumulate=True)
    total = matrix @ h
    with pytest.MonkeyPatch.context() as patch:
        if threaded:
            patch.setattr(kernels, "_VALUES_PER_THREAD", 1)
        for root_features in (
            h[:num_dst],
            h[1 : num_dst + 1],
            h[:num_dst].detach(),
            h[:num_dst] * 3,
        ):
            expected = gradients(torch.cat([scale[:, None] * total, root_features], 1), leaf)
            assert_close(
                gradients(aggregate(h, adjacency, scale, weights, root_features), leaf), expected
            )
    portable = bag_sums(h, adjacency.indices, adjacency.indptr, weights)
    assert_close(gradients(portable, leaf), gradients(total, leaf))


@given(st.integers(0, 9), st.integers(0, 40), st.integers(1, 20), *[st.booleans()] * 3)
def test_fused_attention_equals_torchs(num_dst, edges, width, shared, skips_loops, threaded):
    pairs = random_edges(12, max(num_dst, 1), edges * (num_dst > 0), None)
    adjacency, groups = Adjacency.of_edge_index(pairs, 12, num_dst), 1 if shared else 3
    shapes = [(12, groups, width), (num_dst, groups, width), (12, 3), (num_dst, 3), (num_dst, 3)]
    inputs = attention.Inputs(*(torch.randn(s).double().mul(5).requires_grad_() for s in shapes))
    with pytest.MonkeyPatch.context() as patch:
        if threaded:
            patch.setattr(attention.kernels, "_VALUES_PER_THREAD", 1)
        found = gradients(attention.attend(inputs, adjacency, skips_loops), *inputs)
    expected = gradients(attention.attend_in_torch(inputs, adjacency, skips_loops), *inputs)
    assert_close(found, expected)


@pytest.mark.parametrize("attends_first", [True, False])
def test_gat_equals_pygs_in_either_order(attends_first, monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 1)
    monkeypatch.setattr(lg.nn.GATConv, "_attends_first", lambda *_: attends_first)
    (graph, edge_index, x), (ours, theirs) = undirected_graph([4, 9]), twins("gat")
    batch = first_batch(graph, [-1])
    h = batch.blocks[0].inputs(x.requires_grad_()[batch.input_ids])
    shared = (x, ours.src.weight, ours.bias)
    found = gradients(
        ours(h, batch.blocks[0].adjacency), *shared, ours.src_attention, ours.dst_attention
    )
    *expected, att_src, att_dst = gradients(
        theirs(x, edge_index)[batch.seeds], *shared, theirs.att_src, theirs.att_dst
    )
    assert_close(found, (*expected, att_src[0], att_dst[0]))


def test_dense_operations_equal_torchs(monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 1)
    linear, x = dense.Linear(50, 40).double(), torch.randn(2000, 50).double().requires_grad_()
    plain = torch.nn.functional.linear(x, linear.weight, linear.bias).relu()
    inputs = (x, linear.weight, linear.bias)
    assert_close(gradients(dense.relu_(linear(x)), *inputs), gradients(plain, *inputs))


def twins(layer):
    """Our layer, and PyG's with the same weights."""
    if layer == "sage":
        ours, theirs = lg.nn.SAGEConv(6, 4), pyg.SAGEConv(6, 4)
        theirs.lin_l.weight.data, theirs.lin_r.weight.data = ours.linear.weight.data.chunk(2, 1)
        theirs.lin_l.bias = ours.linear.bias
    elif layer == "gcn":
        ours, theirs = lg.nn.GCNConv(6, 4), pyg.GCNConv(6, 4)
        theirs.lin.weight, theirs.bias = ours.linear.weight, ours.linear.bias
    elif layer == "gin":
        ours = lg.nn.GINConv(6, 4)
        ours.eps.data += 0.5
        theirs = pyg.GINConv(torch.nn.Identity(), eps=0.5)
        theirs.nn = torch.nn.Sequential(ours.first, torch.nn.ReLU(), ours.second)
    else:
        ours, theirs = lg.nn.GATConv(6, 4, heads=2), pyg.GATConv(6, 2, heads=2)
        theirs.lin.weight, theirs.bias = ours.src.weight, ours.bias
        theirs.att_src.data, theirs.att_dst.data = (
            ours.src_attention[None],
            ours.dst_attention[None],
        )
    return ours, theirs


def undirected_graph(loops=()):
    pairs = random_edges(50, 50, 150, None)
    pairs = pairs[:, pairs[0] != pairs[1]]
    loops = torch.tensor([loops, loops], dtype=torch.int64)
    edge_index, x = torch.cat([pairs, pairs.flip(0), loops], 1), torch.randn(52, 6)
    return lg.Graph.from_tensors(edge_index, x=x, val=[51, 4, 9, 30], train=[4]), edge_index, x


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("loops", [[], [*range(0, 52, 2), 4, 51]], ids=["plain", "self-loops"])
def test_a_layer_on_a_block_equals_pygs_on_the_whole_graph(layer, loops):
    (graph, edge_index, x), (ours, theirs) = undirected_graph(loops), twins(layer)
    batch = first_batch(graph, [-1], node_features=[])
    block = batch.blocks[0]
    expected = gradients(theirs(x.requires_grad_(), edge_index)[batch.seeds], x)
    for edges in (block.edge_index, block.adjacency):
        assert_close(gradients(ours(block.inputs(x[batch.input_ids]), edges), x), expected)
    assert_close(ours(block.inputs(batch.features.column("x")), block.adjacency), expected[0])
    if layer != "gcn":  # PyG's takes no pair
        assert_close(theirs(block.inputs(batch.x), block.edge_index), expected[0])


def test_sampled_gcn_is_unbiased():
    (graph, edge_index, x), (ours, theirs) = undirected_graph([4, 9]), twins("gcn")
    loader = datamodule(graph, [2], prefetch=0).train_dataloader()
    batches = [next(iter(loader)) for _ in range(1500)]
    outs = torch.cat([ours(b.blocks[0].inputs(b.x), b.blocks[0].edge_index) for b in batches])
    error = (outs.mean(0) - theirs(x, edge_index)[4]).abs()
    assert (error < 4 * outs.std(0) / 1500**0.5).all()


@pytest.mark.parametrize("workers", [0, 1])
def test_gcn_ignores_self_loops_that_are_hidden_or_held_out(workers):
    (graph, edge_index, x), (ours, theirs) = undirected_graph(list(range(52))), twins("gcn")
    loops = edge_index.shape[1] - 52 + torch.arange(52)
    task = lg.LinkTask(train=loops[:20], val=loops[20:40])
    data = datamodule(graph, [-1], 20, task=task, num_workers=workers)
    batch = next(iter(data.train_dataloader()))
    block = copy.deepcopy(batch.blocks[0].adjacency)
    found = ours(batch.blocks[0].inputs(batch.x), block)
    assert_close(found, theirs(x, edge_index)[batch.blocks[0].dst_ids])


@pytest.mark.parametrize("layer", ["sage", "gcn", "gin"])
def test_second_derivatives_equal_finite_differences(layer, monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 1)  # so that the linear maps use their kernels too
    batch = first_batch(homogeneous(30, 60, train=5, val=3, test=[0]), [3, 2])
    options = {"hidden_size": 3, "layer_norm": layer == "gin"}
    gnn = lg.nn.GNN(batch.graph.schema, layer, **options).double()
    layers = gnn.layerwise().layers

    def force(x):
        h = layers[1](batch.blocks[1], layers[0](batch.blocks[0], x * 1))["node"]
        return torch.autograd.grad(h.tanh().sum(), x, create_graph=True)[0]

    x, weights = batch.x.double().requires_grad_(), tuple(gnn.parameters())
    assert torch.autograd.gradcheck(lambda x, *_: force(x), (x, *weights), fast_mode=True)


def test_a_second_derivative_through_attention_is_an_error():
    batch, conv = first_batch(homogeneous(), [3]), lg.nn.GATConv(6, 4)
    x, block = batch.x.clone().requires_grad_(), batch.blocks[0]
    out = conv(block.inputs(x), block.adjacency).tanh().sum()
    (force,) = torch.autograd.grad(out, x, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.autograd.grad(force.square().sum(), conv.src.weight)


def test_an_edited_edge_index_is_honoured():
    batch, (ours, theirs) = first_batch(homogeneous(), [3]), twins("sage")
    h, edges = batch.blocks[0].inputs(batch.x), batch.blocks[0].edge_index
    fewer = edges[:, torch.randperm(edges.shape[1])[:9]]
    assert_close(ours(h, fewer), theirs(h, fewer))
    edges[0] = 0
    assert_close(ours(h, edges), theirs(h, edges))
    with pytest.raises(lg.InputError, match="whole graph's degrees"):
        lg.nn.GCNConv(6, 4)(h, edges)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("fanouts", [[], [0], [3, 3]])
def test_every_weight_of_a_stack_gets_a_finite_gradient(layer, kind, fanouts):
    graph = GRAPHS[kind]()
    model = lg.nn.GNN(graph.schema, layer, hidden_size=8, num_layers=len(fanouts), layer_norm=True)
    out = typed(model(first_batch(graph, fanouts)), ["paper"])["paper"]
    assert out.shape == (8, 8)
    out.square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("layer", LAYERS)
def test_no_tensor_has_a_feature_row_for_each_edge(layer, monkeypatch):
    graph = homogeneous(60, 20_000, train=10, x=torch.randn(60, 32))
    batch, sizes = first_batch(graph, [-1, -1], node_features=[]), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.is_floating_point():
                sizes.append(out.numel())
            return out

    with Watch():
        lg.nn.GNN(graph.schema, layer, hidden_size=32, heads=1)(batch).sum().backward()
    assert max(sizes) <= 20_000
    assert batch.features.column("x").is_lazy == (layer != "gat")


def test_a_column_is_summed_from_its_store():
    store, index = torch.randn(30, 5), torch.randperm(30)[:12]
    adjacency, column = (
        Adjacency.of_edge_index(random_edges(12, 4, 20, None), 12, 4),
        Column(store, index),
    )
    assert_close(aggregate(column, adjacency), aggregate(store[index], adjacency))
    assert column.is_lazy


def test_wrong_uses_are_refused():
    graph = homogeneous()
    with pytest.raises(lg.InputError, match=r"3 fan-out\(s\), but the model has 2"):
        lg.nn.GNN(graph.schema)(first_batch(graph, [1, 1, 1]))
    with pytest.raises(lg.InputError, match="add_self_loops=False"):
        lg.nn.HeteroConv({WRITES: pyg.GATConv((3, 5), 4)})
    with pytest.raises(IndexError, match="outside the rows"):
        lg.nn.SAGEConv(2, 2)((torch.zeros(3, 2), torch.zeros(1, 2)), torch.tensor([[3], [0]]))


def test_features_that_a_stack_ignores_are_pointed_out():
    with pytest.warns(UserWarning, match=r"ignores those of 'node': \['words'\]"):
        lg.nn.GNN(homogeneous(x=None, features={"words": torch.zeros(200, 2)}).schema)


@pytest.mark.parametrize("width", [3, 16, 21, 100])
@pytest.mark.parametrize("layer", ["sage", "gcn", "gin"])
def test_the_tiled_kernels_equal_plain_torch(monkeypatch, layer, width):
    graph = homogeneous(3000, 60_000, x=torch.randn(3000, width))
    data = datamodule(graph, [20, 20], 3000, node_features=[])
    model, results = lg.nn.GNN(data.schema, layer, hidden_size=90).double(), []
    for native in (True, False):
        for module in (aggregation, dense) * (not native):
            monkeypatch.setattr(module, "is_native", lambda _: False)
        for dtype in (torch.float32, torch.float64):
            out = model.to(dtype)(next(iter(data.predict_dataloader())))
            results.append([out, *torch.autograd.grad(out.square().mean(), model.parameters())])
    assert_close(results[0], results[2], rtol=1e-3, atol=1e-3)
    assert_close(results[1], results[3])


@pytest.mark.parametrize("carry", [None, {}])
def test_attention_to_a_hub_does_not_overflow_float16(carry):
    indptr, indices = torch.tensor([0, 3000]).int(), torch.ones(3000).int()
    rows, terms = torch.full((2, 1, 4), 100.0).half(), torch.zeros(2, 1)
    inputs = attention.Inputs(rows, rows[:1], terms, terms[:1], terms[:1])
    assert_close(
        attention.attend(inputs, Adjacency(indptr, indices, 2, carry=carry), True), rows[:1]
    )
