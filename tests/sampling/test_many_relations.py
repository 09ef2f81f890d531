"""All relations at once, against one relation at a time."""

import copy
import pickle
import sys

import lightning as L
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import lightning_gnn as lg
from tests.gpu import checks
from tests.helpers import datamodule, many_relations, predictor, random_edges, trainer


class OneByOne(lg.NeighborSampler):
    def sample_hop(self, hop, nodes, relation, context):
        return super().sample_hop(hop, nodes, relation, context)


@given(
    st.integers(0, 9),
    st.sampled_from([[3, 2], [-1, 1], [{"r0": 4, "r3": 0, "*": 1}, {"r5": -1, "*": 2}]]),
    st.booleans(),
    st.sampled_from([None, lg.LinkTask(["r0", "r5"]), lg.NodeTask(inductive=True)]),
    st.sampled_from(["in", "out"]),
)
def test_the_batches_are_the_same(seed, fanouts, replace, task, direction):
    graph = many_relations(seed=seed, direction=direction)
    found, expected = (
        next(
            iter(
                datamodule(
                    graph, task=task, sampler=kind(fanouts, replace=replace)
                ).train_dataloader()
            )
        )
        for kind in (lg.NeighborSampler, OneByOne)
    )
    checks.assert_same(checks.every_tensor(found), checks.every_tensor(expected))


def models(schema, **options):
    """A stacked one and one with a layer for each relation, from one seed."""
    for stacked in (True, False):
        torch.manual_seed(0)
        yield lg.nn.GNN(schema, hidden_size=4, stack_relations=stacked, **options).double()


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": lg.NeighborSampler([3, 2])},
        {"sampler": lg.NeighborSampler([3, 0])},
        {"sampler": lg.NeighborSampler([3, {"r3": 0, "r7": 0, "r11": 0, "*": 1}], precompute=True)},
        {"sampler": lg.LaborSampler([3, 2])},
        {"sampler": lg.ShadowSampler([2, 2])},
        {"num_workers": 1},
        pytest.param({"placement": lg.Placement("mapped", "device")}, marks=checks.interpreted),
    ],
    ids=str,
)
def test_stacked_layers_give_the_same_outputs_and_gradients(options):
    data = datamodule(many_relations(), **options)
    batch = next(iter(data.train_dataloader()))
    stacked, separate = models(data.schema, featureless="constant")
    outputs = [model(batch) for model in (stacked, separate)]
    assert_close(*outputs)
    for output in outputs:
        output["b"].square().sum().backward()
    gradients = copy.deepcopy(stacked)
    gradients.load_state_dict({k: w.grad for k, w in separate.named_parameters()}, strict=False)
    assert_close([w.grad for w in stacked.parameters()], list(gradients.parameters()))
    assert len(list(stacked.parameters())) < len(list(separate.parameters())) / 2
    data.teardown()


def test_a_second_derivative_is_the_same():
    data = datamodule(many_relations())
    batch, results = next(iter(data.train_dataloader())), []
    for model in models(data.schema):
        table = model.inputs[data.schema.node_types.index("c")].weight
        (first,) = torch.autograd.grad(model(batch)["b"].pow(3).sum(), table, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), table))
    assert_close(*results)


def test_embeddings_are_the_same_with_hubs_in_pieces():
    graph, tables = many_relations(), []
    for model, limit in zip(models(graph.schema), (9 * 6 * 1024, "1GB")):
        folder = lg.embed(model, graph, f"out-{limit}", memory_limit=limit)
        tables.append(
            [pq.read_table(folder / t).sort_by("id")["embedding"].to_pylist() for t in "abcd"]
        )
    assert_close(*tables)


class Own(L.LightningModule):
    """With groups of parameters, which are not in the module's order."""

    def __init__(self, schema, stacked):
        super().__init__()
        torch.manual_seed(0)
        self.gnn = lg.nn.GNN(schema, hidden_size=4, stack_relations=stacked)
        self.head = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        return batch.mean((self.head(self.gnn(batch)["b"])[:, 0] - batch.y["b"]) ** 2)

    def configure_optimizers(self):
        weights = [*self.head.parameters(), *self.gnn.parameters()]
        groups = [
            {"params": [w for w in weights if w.dim() == n], "weight_decay": n / 9} for n in (2, 1)
        ]
        return torch.optim.AdamW(groups, lr=0.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda data, stacked: Own(data.schema, stacked),
        lambda data, stacked: predictor(data, stack_relations=stacked),
    ],
)
def test_a_checkpoint_with_a_layer_for_each_relation_resumes(make):
    """The first release saved them so."""

    def fit(stacked, epochs, ckpt_path=None):
        data = datamodule(many_relations())
        model, run = (
            make(data, stacked),
            trainer(max_epochs=epochs, precision="64-true", limit_val_batches=0),
        )
        run.fit(model, data, ckpt_path=ckpt_path)
        run.save_checkpoint(f"{stacked}-{epochs}.ckpt")
        return model

    fit(False, 1)
    resumed, expected = fit(True, 2, "False-1.ckpt"), fit(True, 2)
    assert_close(resumed.state_dict(), expected.state_dict())
    assert_close(pickle.loads(pickle.dumps(resumed.gnn)).state_dict(), expected.gnn.state_dict())


def test_the_calls_of_a_step_do_not_grow_with_the_relations():
    def calls(count):
        pairs = random_edges(2000, 2000, 4000, torch.Generator().manual_seed(0))
        edges = {("n", f"r{i}", "n"): pairs[:, i::count] for i in range(count)}
        graph = lg.Graph.from_tensors(edges, x={"n": torch.randn(2000, 4)}, train={"n": range(64)})
        data = datamodule(graph, [9, 9], prefetch=0)
        batches, model, events = (
            iter(data.train_dataloader()),
            lg.nn.GNN(graph.schema, hidden_size=4),
            [],
        )
        model(next(batches))["n"].sum().backward()
        sys.setprofile(lambda *_: events.append(None))
        try:
            model(next(batches))["n"].sum().backward()
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 1.1 * calls(10)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda seeds, context: context.all_neighbors(seeds["a"]), "for each of the types"),
        (lambda seeds, context: context.all_neighbors({"a": seeds["a"]}), "for each of the types"),
        (lambda seeds, context: context.all_neighbors(seeds, {"*": 1}), "for each triple"),
    ],
)
def test_all_neighbors_names_a_mistake(draw, message):
    sampler = lg.Sampler()
    sampler.sample = draw
    with pytest.raises(lg.InputError, match=message):
        next(iter(datamodule(many_relations(), sampler=sampler).train_dataloader()))
