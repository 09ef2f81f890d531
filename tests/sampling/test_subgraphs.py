"""Samplers that give each seed a subgraph of its own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.sampling import ppr
from tests.helpers import GRAPHS, batch_hash, datamodule, homogeneous, trainer, typed
from tests.sampling.subgraphs import (
    SAMPLERS,
    RandomWalks,
    edge_list,
    induced,
    pagerank,
    subgraphs_of,
    within,
)
from tests.tasks.graphs import EDGE, carried, labelled_pairs, linked, tensors

each_kind = pytest.mark.parametrize("kind", GRAPHS)
each_sampler = pytest.mark.parametrize("name", SAMPLERS)


def all_subgraphs(loader):
    return [each for batch in loader for each in subgraphs_of(batch)]


@each_kind
@pytest.mark.parametrize("direction", ["in", "out"])
def test_shadow_with_all_neighbours_is_the_induced_neighbourhood(kind, direction):
    graph = GRAPHS[kind](direction=direction)
    edges = edge_list(graph)
    found = all_subgraphs(datamodule(graph, sampler=lg.ShadowSampler([-1, -1])).val_dataloader())
    assert len(found) > 10
    for seed, _, nodes, among in found:
        assert nodes == within(edges, seed, 2)
        assert among == induced(edges, nodes)


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11))), st.integers(0, 3), st.data())
def test_any_graph_gives_all_edges_among_the_nodes(pairs, hops, draw):
    """With loops, parallel edges, held-out edges and a hub, whose edges are searched."""
    pairs += [(i % 12, 0) for i in range(draw.draw(st.sampled_from([0, 700])))]
    edge_index = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    graph = lg.Graph.from_tensors(edge_index, num_nodes=12)
    held_out = draw.draw(st.sets(st.integers(0, len(pairs) - 1))) if pairs else set()
    relation = graph.schema.relation()

    class Without(lg.NodeTask):
        def seeds(self, graph, split):
            messages = lg.MessageGraph(graph, {relation: sorted(held_out)})
            return lg.NodeSeeds(graph, [0, 5, 5, 11], messages=messages)

    edges = edge_list(graph, {(relation, number) for number in held_out})
    data = datamodule(graph, task=Without(), sampler=lg.ShadowSampler([2] * hops), prefetch=0)
    found = all_subgraphs(data.train_dataloader())
    assert len(found) == 3
    for seed, _, nodes, among in found:
        assert nodes <= within(edges, seed, hops) and len(nodes) < 2 ** (hops + 1)
        assert among == induced(edges, nodes)


def test_shadows_first_hop_is_the_neighbour_samplers():
    graph = homogeneous()
    (hop,) = datamodule(graph, [3], batch_size=99).val_dataloader()
    src, dst = hop.input_ids[hop.blocks[0].edge_index]
    data = datamodule(graph, sampler=lg.ShadowSampler([3]))
    for (_, seed), _, nodes, _ in all_subgraphs(data.val_dataloader()):
        assert {number for _, number in nodes} == {seed, *src[dst == seed].tolist()}


@each_kind
def test_ppr_takes_the_top_nodes_of_the_exact_pagerank(kind):
    graph = GRAPHS[kind]()
    edges = edge_list(graph)
    data = datamodule(graph, sampler=lg.PPRSampler(7, alpha=0.3, epsilon=1e-7))
    for seed, _, nodes, among in all_subgraphs(data.val_dataloader()):
        scores = pagerank(edges, seed, 0.3)
        reachable = {node for node, score in scores.items() if score > 1e-12}
        assert len(nodes) == min(7, len(reachable))
        worst_kept = min((scores[node] for node in nodes - {seed}), default=1)
        assert all(scores[node] <= worst_kept + 1e-5 for node in reachable - nodes)
        assert among == induced(edges, nodes)


def test_ppr_gives_a_hub_its_neighbours_whatever_epsilon_is():
    star = torch.stack([torch.arange(1, 50), torch.zeros(49, dtype=torch.int64)])
    data = datamodule(lg.Graph.from_tensors(star, val=[0]), sampler=lg.PPRSampler(5, epsilon=0.5))
    assert len(next(iter(data.val_dataloader())).input_ids) == 5


@each_kind
@each_sampler
def test_a_seeds_subgraph_depends_on_no_other_seed(kind, name, monkeypatch):
    graph = GRAPHS[kind]()
    together = all_subgraphs(datamodule(graph, sampler=SAMPLERS[name]()).val_dataloader())
    monkeypatch.setattr(ppr, "_ROWS_AT_ONCE", 2000)
    for size in (1, 5):
        data = datamodule(graph, sampler=SAMPLERS[name](), batch_size=size)
        assert all_subgraphs(data.val_dataloader()) == together


@each_sampler
def test_threads_and_workers_change_no_batch(name):
    def hashes(**options):
        data = datamodule(homogeneous(), sampler=SAMPLERS[name](), **options)
        return [batch_hash(batch) for batch in data.train_dataloader()]

    assert hashes(overlap=False) == hashes(prefetch=3) == hashes(num_workers=1)


@each_kind
@each_sampler
@pytest.mark.parametrize("task", [lg.LinkTask, lg.EdgeTask])
def test_targets_and_held_out_edges_are_in_no_subgraph(kind, name, task):
    graph, (_, target, reverse, _) = linked(kind), tensors(kind)
    split = {"val": 0.2, "test": 0.1}
    data = datamodule(graph, task=task(target, split=split), sampler=SAMPLERS[name]())

    def seed_pairs(batch):
        src, dst = graph.find_edges(typed(batch.seeds, [target])[target], target)
        return set(zip(src.tolist(), dst.tolist()))

    held_out = set().union(*map(seed_pairs, data.val_dataloader()))
    seen = set()
    for batch in data.train_dataloader():
        edges = {*carried(batch, target), *((b, a) for a, b in carried(batch, reverse))}
        assert not edges & (seed_pairs(batch) | held_out)
        seen |= edges
    assert held_out and len(seen) > 30


def test_hidden_edges_steer_no_pagerank():
    graph = linked("homogeneous")
    relation = graph.schema.relation()
    task = lg.LinkTask(train=range(6), val=[], test=[], negatives=0)
    data = datamodule(graph, task=task, sampler=lg.PPRSampler(5, epsilon=1e-6))
    (batch,) = data.train_dataloader()
    targets = set(labelled_pairs([batch], relation, 1))
    src, dst = (ends.tolist() for ends in graph.find_edges(range(graph.num_edges())))
    kept = [pair for pair in zip(src, dst) if pair not in targets and pair[::-1] not in targets]
    without = lg.Graph.from_tensors(torch.tensor(kept).T, num_nodes=40, val=batch.output_ids)
    (expected,) = datamodule(without, sampler=data.sampler, batch_size=99).val_dataloader()
    assert batch.input_ids.equal(expected.input_ids)


@pytest.mark.parametrize(
    "sampler",
    [
        lg.ShadowSampler([-1, -1], temporal="uniform"),
        lg.ShadowSampler([2, 2], temporal="latest"),
        RandomWalks(temporal="uniform"),
    ],
    ids=repr,
)
def test_a_temporal_subgraph_has_all_earlier_edges_and_no_other(sampler):
    times = torch.arange(152) * 7 % 20
    graph = linked("homogeneous", edge_time={EDGE: times})
    data = datamodule(graph, task=lg.LinkTask(hold_out=False), sampler=sampler)
    found = all_subgraphs(data.train_dataloader())
    for seed, cutoff, nodes, among in found:
        past = [edge for edge in edge_list(graph) if times[edge[1]] < cutoff]
        assert among == induced(past, nodes) and nodes <= within(past, seed, 2)
    assert sum(len(among) for *_, among in found) > 100


@each_sampler
@pytest.mark.parametrize("depth", [0, 1, 4])
def test_a_gnn_of_any_depth_equals_a_pass_over_each_subgraph_alone(name, depth):
    graph = homogeneous()
    batch = next(iter(datamodule(graph, sampler=SAMPLERS[name](), batch_size=4).val_dataloader()))
    gnn = lg.nn.GNN(graph.schema, hidden_size=5, num_layers=depth)
    for row, ((_, seed), _, _, edges) in zip(gnn(batch), subgraphs_of(batch)):
        pairs = torch.tensor([(src[1], dst[1]) for _, _, src, dst in edges], dtype=torch.int64)
        x = graph.node_features()["x"]
        alone = lg.Graph.from_tensors(pairs.view(-1, 2).T, x=x, val=[seed])
        (whole,) = datamodule(alone, [-1] * depth).val_dataloader()
        plain = lg.nn.GNN(alone.schema, hidden_size=5, num_layers=depth)
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(gnn.parameters()), plain.parameters()
        )
        assert_close(row, plain(whole)[0])


@each_sampler
def test_to_pyg_and_any_loop_over_blocks_give_the_same_rows(name):
    import torch_geometric.nn as pyg

    task = lg.NodeTask(val=[3, 9, 3, 199])
    (batch,) = datamodule(homogeneous(), task=task, sampler=SAMPLERS[name]()).val_dataloader()
    convs = [pyg.SAGEConv(6, 6) for _ in range(3)]
    merged = batch.to_pyg()
    assert "num_sampled_edges" not in merged
    h, expected = batch.x, merged.x
    for conv, block in zip(convs, batch.blocks_for(3)):
        h, expected = conv(block.inputs(h), block.edge_index), conv(expected, merged.edge_index)
    assert_close(batch.outputs(h), expected[: merged.batch_size])

    shallow = convs[0](batch.blocks[0].inputs(batch.x), batch.blocks[0].edge_index)
    assert_close(batch.outputs(shallow), convs[0](merged.x, merged.edge_index)[:4])


@each_sampler
def test_to_pyg_has_a_typed_graphs_edges_and_pairs(name):
    graph, (_, target, _, _) = linked("heterogeneous"), tensors("heterogeneous")
    data = datamodule(graph, task=lg.LinkTask(target), sampler=SAMPLERS[name]())
    batch = next(iter(data.train_dataloader()))
    merged = batch.to_pyg()
    for relation in graph.schema.relations:
        edges = merged[relation]
        src, dst = graph.find_edges(edges.e_id, relation)
        assert sorted(edges.e_id.tolist()) == sorted(batch.blocks[0].edge_ids[relation].tolist())
        assert merged[relation[0]].n_id[edges.edge_index[0]].equal(src)
        assert merged[relation[2]].n_id[edges.edge_index[1]].equal(dst)
    users = merged["user"].n_id[merged[target].edge_label_index[0]]
    assert users.equal(batch.output_ids["user"][batch.pairs[target][0]])


@pytest.mark.parametrize("name", ["shadow", "ppr"])
@pytest.mark.parametrize(
    ("task", "module", "layer"),
    [
        (lg.NodeTask(fold=(0, 4)), lg.NodePredictor, "gat"),
        (lg.EdgeTask("buys"), lg.EdgePredictor, "gcn"),
        (lg.LinkTask("buys"), lg.LinkPredictor, "sage"),
    ],
    ids=["node", "edge", "link"],
)
def test_the_ready_modules_train_on_a_typed_graph(name, task, module, layer):
    data = datamodule(linked("heterogeneous"), task=task, sampler=SAMPLERS[name](), batch_size=99)
    model = module(data.schema, layer, target=task.target, hidden_size=8, num_layers=3, lr=0.02)
    losses = []
    for _ in range(2):
        run = trainer(max_epochs=4, limit_val_batches=0)
        run.fit(model, data)
        losses.append(run.callback_metrics["train/loss"])
    assert losses[1] < losses[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lg.PPRSampler(0), "k must be"),
        (lambda: lg.PPRSampler(alpha=1), "alpha must be"),
        (lambda: lg.PPRSampler(epsilon=0), "epsilon must be"),
        (lambda: lg.ShadowSampler(3), "fanouts must be a list"),
        (lambda: lg.ShadowSampler([{"cites": 2}]), "leaves out"),
        (lambda: lg.ShadowSampler([2], weighted=True), "needs edge weights"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(lg.InputError, match=message):
        datamodule(GRAPHS["heterogeneous"](), sampler=make())
