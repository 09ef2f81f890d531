"""What a user's sampler can do through its context."""

import numpy as np
import pytest
import torch

import lightning_gnn as lg
from tests.helpers import CITES, GRAPHS, WRITES, batch_hash, datamodule, homogeneous
from tests.sampling.subgraphs import RandomWalks, edge_list, induced
from tests.tasks.graphs import EDGE, carried, linked


def sampled_by(function, graph=None, temporal=None, **options):
    """The first batch, where `function(seeds, context)` is the sampler."""

    class Own(lg.Sampler):
        supports_time = True

        def sample(self, seeds, context):
            return function(seeds, context)

    sampler = Own(options.pop("num_hops", 1))
    sampler.temporal = temporal
    data = datamodule(graph or homogeneous(), sampler=sampler, prefetch=0, **options)
    return next(iter(data.train_dataloader()))


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_hop_loop_of_the_users_equals_the_neighbour_sampler(kind):
    def loop(seeds, context):
        subgraph = context.start()
        for hop, fanout in enumerate([3, 2]):
            edges = [
                context.neighbors(subgraph.frontier[relation[2]], relation, fanout, purpose=hop)
                for relation in reversed(context.relations)
            ]
            subgraph = context.expand(subgraph, edges)
        return subgraph

    expected = next(iter(datamodule(GRAPHS[kind](), [3, 2]).train_dataloader()))
    assert batch_hash(sampled_by(loop, GRAPHS[kind](), num_hops=2)) == batch_hash(expected)


def test_a_relation_that_is_left_out_has_no_edges():
    batch = sampled_by(lambda _, context: context.expand(context.start(), []))
    assert batch.blocks[0].edge_index.shape == (2, 0) and batch.input_ids.equal(batch.seeds)


@pytest.mark.parametrize("temporal", [None, "uniform"])
def test_degrees_and_ranges_are_those_of_the_visible_edges(temporal):
    def check(seeds, context):
        nodes = seeds["node"]
        everything = context.neighbors(nodes, EDGE)
        degrees = context.degrees(nodes, EDGE)
        assert degrees.equal(torch.bincount(everything.dst, minlength=len(nodes)))
        ranks = torch.arange(len(everything)) - torch.searchsorted(everything.dst, everything.dst)
        start, stop = degrees // 3, degrees - degrees // 4
        inside = (ranks >= start[everything.dst]) & (ranks < stop[everything.dst])
        part = context.neighbors_in_range(nodes, EDGE, start, stop)
        assert part.edge_ids.equal(everything.edge_ids[inside]) and 0 < len(part) < len(everything)
        assert part.src.equal(everything.src[inside])
        return context.expand(context.start(), [everything])

    graph = linked("homogeneous", edge_time={EDGE: torch.arange(152) % 19})
    batch = sampled_by(check, graph, temporal, task=lg.LinkTask(), batch_size=16)
    assert len(carried(batch, EDGE)) > 20


@pytest.mark.parametrize("weights", [None, [1.0, 1.0, 2.0, 4.0]])
def test_copies_of_a_node_walk_independently(weights):
    """From node 0 over 1 to 4 to the one node 5, and on to 6 or 7."""
    pairs = [[1, 2, 3, 4, 5, 5, 5, 5, 6, 7], [0, 0, 0, 0, 1, 2, 3, 4, 5, 5]]
    weight = weights and torch.tensor(weights + [1.0] * 6)
    graph = lg.Graph.from_tensors(pairs, train=[0], edge_weight=weight)
    steps = []

    def walk(seeds, context):
        walkers = seeds["node"].repeat(8000)
        for _ in range(3):
            walkers = context.neighbors(walkers, EDGE, 1, weighted=True).sources
            steps.append(walkers.ids.numpy())
        assert len(context.random(walkers, "restart").unique()) == 8000
        return context.induced_subgraph([walkers])

    sampled_by(walk, graph)
    shares = np.histogram2d(steps[0], steps[2], bins=(4, 2))[0] / 8000
    first = np.array(weights or [1] * 4)
    assert np.abs(shares - first[:, None] / first.sum() / 2).max() < 0.02


def test_walkers_that_restart_or_are_moved_stay_independent():
    def walk(seeds, context):
        relation = ("item", "bought_by", "user")
        walkers = context.neighbors(seeds["user"].repeat(200), relation, 1).sources
        goes_home = context.random(walkers, "restart") < 0.5
        (home,) = context.restart(walkers[goes_home])
        assert home.node_type == "user" and home.seed.equal(walkers.seed[goes_home])
        assert home.ids.equal(seeds["user"].ids[home.seed - len(seeds["item"])])
        moved = context.nodes("user", home.ids, like=home)
        everything = context.compact([context.neighbors(seeds["user"], relation).sources])[0]
        for nodes in (home, moved):
            again = context.neighbors(nodes, relation, 1).sources
            assert len(context.compact([again])[0]) == len(everything) > len(seeds["user"])
            assert not again.ids.equal(walkers.ids[goes_home])
        return context.induced_subgraph([again])

    batch = sampled_by(walk, linked("heterogeneous"), task=lg.LinkTask("buys"))
    assert len(batch.input_ids["item"]) > len(batch.output_ids["item"])


def test_a_shared_subgraph_has_each_node_once():
    def shared(seeds, context):
        found = context.neighbors(seeds["node"], EDGE, 4).sources
        return context.induced_subgraph([found, context.nodes("node", [7, 7])], per_seed=False)

    batch = sampled_by(shared, num_hops=2)
    ids = batch.input_ids.tolist()
    assert len(set(ids)) == len(ids) and 7 in ids
    expected = induced(edge_list(batch.graph), {("node", number) for number in ids})
    assert sorted(batch.blocks[0].edge_ids.tolist()) == sorted(edge[1] for edge in expected)


def test_compact_keeps_a_node_once_for_each_seed_or_once_in_all():
    def check(seeds, context):
        nodes = context.nodes("node", [5, 6, 5, 5], seed=[0, 0, 1, 0])
        distinct, (positions,) = context.compact([nodes])
        assert (distinct.ids.tolist(), distinct.seed.tolist()) == ([5, 6, 5], [0, 0, 1])
        assert positions.tolist() == [0, 1, 2, 0]
        assert context.compact([nodes], per_seed=False)[0].ids.tolist() == [5, 6]
        return context.induced_subgraph([distinct])

    assert sampled_by(check).input_ids[8:].tolist() == [5, 6, 5]


def test_capabilities_are_declared_anew_with_new_sampling_code():
    class Hops(lg.NeighborSampler):
        def sample_hop(self, *arguments):
            return super().sample_hop(*arguments)

    class Declared(lg.NeighborSampler):
        supports_gpu = supports_cooperation = True

        def sample(self, seeds, context):
            return super().sample(seeds, context)

    assert Hops([2]).gpu_problem() == "Hops has no GPU kernel" and Hops([2]).supports_cooperation
    assert Declared([2]).gpu_problem() is None and Declared([2]).supports_cooperation
    for sampler in (RandomWalks(), lg.ShadowSampler(), lg.PPRSampler()):
        assert sampler.gpu_problem() and not sampler.supports_cooperation


def test_a_sampler_with_no_method_is_refused_at_once():
    with pytest.raises(lg.InputError, match="must define one of"):
        datamodule(homogeneous(), sampler=lg.Sampler(2))


def first_hop(seeds, context):
    return context.neighbors(seeds["node"], EDGE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, c: s["nodes"], "Did you mean 'node'"),
        (lambda s, c: c.nodes("node", [1], like=s["node"]), "a row for each id"),
        (lambda s, c: s, "Return the result of"),
        (lambda s, c: c.start(), r"gave 0 hop\(s\), but its num_hops is 1"),
        (lambda s, c: c.neighbors(s["node"].ids, EDGE), "lead to a NodeSet"),
        (lambda s, c: c.neighbors(s["node"], "edge"), "not one of context.relations"),
        (lambda s, c: c.neighbors(s["node"], EDGE, 1, latest=True), "for a temporal sampler"),
        (lambda s, c: c.nodes("node", [200]), "out of range"),
        (lambda s, c: c.nodes("node", [1], seed=[8]), "out of range"),
        (lambda s, c: c.induced_subgraph([c.nodes("node", [1])]), "which seed"),
        (lambda s, c: c.induced_subgraph([first_hop(s, c)]), "list of NodeSets"),
        (lambda s, c: c.expand(c.start(), [c.neighbors(s["node"][:2], EDGE)]), "frontier"),
        (lambda s, c: c.expand(c.start(), 2 * [first_hop(s, c)]), "one result for each"),
        (lambda s, c: c.expand(c.induced_subgraph([]), []), "is finished"),
        (lambda s, c: c.neighbors_in_range(s["node"], EDGE, [0] * 8, [99] * 8), "start <= stop"),
    ],
)
def test_a_mistake_is_named(function, message):
    with pytest.raises(lg.InputError, match=message):
        sampled_by(function)


def test_walkers_draw_anew_at_each_move_along_each_relation_and_for_each_type():
    numbers = []

    def draw(seeds, context):
        walkers = seeds["paper"].repeat(2)
        for _ in range(2):
            numbers.append(context.random(walkers, "jump"))
            walkers = context.nodes("paper", walkers.ids, like=walkers)
        for relation in (CITES, WRITES):
            numbers.append(context.random(context.neighbors(walkers, relation, 1).sources, "jump"))
        numbers.extend(context.random(context.nodes(t, [1]), "jump") for t in ("paper", "author"))
        return context.induced_subgraph([])

    sampled_by(draw, GRAPHS["heterogeneous"]())
    assert len(torch.cat(numbers).unique()) == len(torch.cat(numbers))


def test_editing_the_seeds_ids_changes_no_batch():
    def edit(seeds, context):
        seeds["node"].ids.zero_()
        return context.induced_subgraph([])

    batch = sampled_by(edit)
    assert torch.equal(batch.input_ids, batch.seeds)


def test_new_sampling_code_inherits_no_ability_and_no_dead_method():
    class Mixin:
        def sample(self, seeds, context):
            return context.induced_subgraph([])

    class Mixed(Mixin, lg.NeighborSampler):
        pass

    class Choosing(lg.ShadowSampler):
        def choose(self, hop):
            return []

    assert not (Mixed.supports_gpu or Mixed.supports_cooperation or Mixed.supports_time)
    with pytest.raises(lg.InputError, match="choose would never run"):
        datamodule(homogeneous(), sampler=Choosing())
