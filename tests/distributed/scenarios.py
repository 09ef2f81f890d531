"""Runs whose results must not depend on the number of ranks. One launch does them all."""

import os

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import lightning_gnn as lg
from tests.helpers import (
    GRAPHS,
    Recorder,
    datamodule,
    heterogeneous,
    homogeneous,
    predictor,
    trainer,
    typed,
)
from tests.processes import THOROUGH

GLOBAL_BATCH = 12
TASK_RANKS = 3  # the launches of this size also run the other tasks
TIGHT = {"rtol": 0, "atol": 1e-9}
LAYERS = ("sage", "gcn", "gat", "gin")


def copy_of(grad):
    return grad.clone().coalesce() if grad.is_sparse else grad.clone()


class Trace(Recorder):
    """Also keeps the gradients of each step."""

    def __init__(self):
        super().__init__()
        self.gradients = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seeds.append([s for ids in typed(batch.seeds, "_").values() for s in ids.tolist()])

    def on_before_optimizer_step(self, trainer, module, optimizer):
        weights = module.named_parameters()
        self.gradients.append({k: None if w.grad is None else copy_of(w.grad) for k, w in weights})


class PygModel(L.LightningModule):
    """A user's model: PyG's attention with edge features, and a learned embedding."""

    def __init__(self, schema):
        super().__init__()
        torch.manual_seed(0)
        self.schema = schema
        self.inputs = torch.nn.ModuleDict(
            {
                t: torch.nn.Linear(n, 4)
                if (n := schema.feature_size(t))
                else lg.nn.NodeEmbedding(schema, 4, t)
                for t in schema.node_types
            }
        )
        self.convs = torch.nn.ModuleList(
            lg.nn.HeteroConv(
                {
                    r: pyg.GATConv((4, 4), 4, edge_dim=2, add_self_loops=False)
                    for r in schema.relations
                }
            )
            for _ in range(2)
        )

    def forward(self, batch):
        types, relations = self.schema.node_types, self.schema.relations
        x, ids = typed(batch.x, types), typed(batch.input_ids, types)
        h = {t: module(x[t] if t in x else ids[t]) for t, module in self.inputs.items()}
        for conv, block in zip(self.convs, batch.blocks):
            attr = {r: frame["x"] for r, frame in typed(block.edge_features, relations).items()}
            src, dst = block.inputs(h)
            out = conv((src, dst), typed(block.edge_index, relations), edge_attr=attr)
            h = {t: (dst[t] + out.get(t, 0)).tanh() for t in types}
        target = "paper" if "paper" in types else types[0]
        return batch.outputs(h)[target], typed(batch.y, types)[target]

    def training_step(self, batch, _):
        return batch.mean(F.cross_entropy(*self(batch), reduction="none"))

    def test_step(self, batch, _):
        self.log("test/loss", self.training_step(batch, _), sync_dist=True)

    def predict_step(self, batch, _):
        return {"ids": batch.seeds, "scores": {"paper": self(batch)[0]}}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OwnLayers(PygModel):
    def __init__(self):
        L.LightningModule.__init__(self)
        torch.manual_seed(0)
        self.convs = torch.nn.ModuleList([lg.nn.GINConv(6, 4), lg.nn.SAGEConv(4, 3)])

    def forward(self, batch):
        h = batch.x
        for conv, block in zip(self.convs, batch.blocks):
            h = conv(block.inputs(h), block.adjacency).tanh()
        return batch.outputs(h), batch.y

    def validation_step(self, batch, _):
        self.log("val/loss", self.training_step(batch, _), sync_dist=True)


def make_trainer(size, strategy, cooperation=None, **options):
    strategy = lg.CooperativeDDPStrategy(**cooperation) if cooperation else strategy
    strategy = strategy if size > 1 else "auto"
    nodes = int(os.environ.get("MACHINES", 1))
    options |= {"num_nodes": nodes, "devices": size // nodes, "precision": "64-true"}
    return trainer(strategy=strategy, **options)


def short_task(graph, **splits):
    """Predicts the last 25 nodes: any isolated ones, and one that is left for the last batch."""
    types = graph.schema.node_types
    count = graph.num_nodes("paper" if "paper" in types else types[0])
    return lg.NodeTask(predict=range(count - 25, count), **splits)


def train(size, strategy, graph, make, fanouts=(3, 2), task=None, ckpt_path=None, **options):
    task = task or short_task(graph)
    # One process takes all neighbours instead, as the reference.
    sampler = lg.NeighborSampler(fanouts, precompute=options.pop("precompute", False) and size > 1)
    data, trace = datamodule(graph, (), GLOBAL_BATCH // size, task=task, sampler=sampler), Trace()
    model = make(data)
    callbacks = [trace, *options.pop("callbacks", ())]
    run = make_trainer(size, strategy, callbacks=callbacks, **{"max_epochs": 2, **options})
    run.fit(model, data, ckpt_path=ckpt_path)
    logged = {
        name: float(value)
        for name, value in run.callback_metrics.items()
        if not name.startswith("cooperation/")
    }
    (scores,) = run.test(model, data, verbose=False)
    outputs = {
        (name, node): row
        for result in run.predict(model, data)
        for name, ids in typed(result["ids"], ["paper"]).items()
        for node, row in zip(ids.tolist(), typed(result["scores"], ["paper"])[name])
    }
    return {
        "weights": model.state_dict(),
        "gradients": trace.gradients,
        "scores": logged | scores,
        "outputs": outputs,
        "seeds": trace.seeds,
        "steps": len(data.train_dataloader()) if size == 1 else run.num_training_batches,
    }


def assert_equal_to_one_process(results, expected):
    for result in results:
        assert_close(result["gradients"], expected["gradients"], **TIGHT)
        assert_close(result["weights"], expected["weights"], **TIGHT)
        assert result["scores"] == pytest.approx(expected["scores"], abs=1e-6)
        assert len(result["seeds"]) == len(expected["seeds"])
    for step, seeds in enumerate(expected["seeds"]):
        assert sorted(s for result in results for s in result["seeds"][step]) == sorted(seeds)
    assert sum(len(result["outputs"]) for result in results) == len(expected["outputs"])
    outputs = {key: row for result in results for key, row in result["outputs"].items()}
    assert_close(outputs, expected["outputs"], **TIGHT)


def cases():
    """37 training seeds leave one for the last batch, so that it is empty on all ranks but one."""
    torch.manual_seed(0)
    for kind, graph in GRAPHS.items():
        for layer in LAYERS:
            yield (
                f"{kind}-{layer}",
                {"graph": graph(train=37), "make": lambda d, k=layer: predictor(d, k)},
            )
        yield f"{kind}-pyg", {"graph": graph(train=41), "make": lambda d: PygModel(d.schema)}
    for count in (1, GLOBAL_BATCH):
        yield f"{count} seeds", {"graph": homogeneous(train=count), "make": predictor}
    binary = homogeneous(y=torch.arange(200) % 2)
    yield (
        "two validation seeds",
        {"graph": binary, "make": predictor, "task": short_task(binary, val=[0, 1])},
    )
    yield (
        "101 test seeds",
        {"graph": binary, "make": predictor, "task": lg.NodeTask(test=range(101))},
    )
    yield (
        "repeated seeds",
        {"graph": binary, "make": predictor, "task": short_task(binary, train=[3, 4] * 9)},
    )
    yield "no hops", {"graph": heterogeneous(), "make": predictor, "fanouts": []}
    yield "regression", {"graph": homogeneous(y=torch.randn(200, 2)), "make": predictor}
    y = {"paper": torch.arange(90) % 3, "author": torch.arange(50) % 4, "venue": torch.arange(4)}
    seeds = {"paper": range(13), "author": [7], "venue": []}
    task = lg.NodeTask(train=seeds, val={**seeds, "venue": [0]}, test={**seeds, "venue": [1]})
    yield "rare targets", {"graph": heterogeneous(y=y), "make": predictor, "task": task}
    fanouts = [{"cites": 2, "writes": -1, "*": 0}, {"tags": 1, "*": 2}]
    options = {"use_distributed_sampler": False, "reload_dataloaders_every_n_epochs": 1}
    yield (
        "by relation",
        {"graph": heterogeneous(), "make": predictor, "fanouts": fanouts, **options},
    )

    counts = {"paper": 90, "author": 50, "tag": 7, "venue": 4}
    # In float64, so that the aggregates are too.
    rows = torch.randn(200, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    papers = heterogeneous(x={name: rows[-count:] for name, count in counts.items()})
    precomputed = {"fanouts": [3, -1], "precompute": True}
    yield "precomputed", {"graph": papers, "make": lambda d: predictor(d, "gcn"), **precomputed}
    # The loader learns what this one reads in mid-epoch, and places the graph anew.
    precomputed |= {"val_check_interval": 2, "num_sanity_val_steps": 0}
    graph = homogeneous(x=rows)
    yield "precomputed, own model", {"graph": graph, "make": lambda _: OwnLayers(), **precomputed}


CASES = [name for name, _ in cases()]


def is_run(size, case):
    """Three ranks run every case, and the others those in which their number matters most."""
    core = ("homogeneous-sage", "heterogeneous-gat", "skipped relations", "partitions")
    return THOROUGH or size in (1, TASK_RANKS) or case in core or case.endswith("seeds")


def compare(ranks, single, case):
    if not is_run(len(ranks), case):
        pytest.skip("a slow variant, for THOROUGH=1")
    assert_equal_to_one_process([rank[case] for rank in ranks], single[case])


def refusal(size, strategy, **options):
    data = datamodule(options.pop("graph", None) or homogeneous(), **options)
    try:
        make_trainer(size, strategy).fit(predictor(data), data)
    except lg.InputError as error:
        return str(error)


def run_all(size, strategy, folder):
    results = {name: train(size, strategy, **case) for name, case in cases() if is_run(size, name)}
    case = {"graph": heterogeneous(), "make": predictor}
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    results["whole"] = train(size, strategy, **case, callbacks=[saver], enable_checkpointing=True)
    results["resumed"] = train(size, strategy, **case, ckpt_path=folder / "step=6.ckpt")
    results["checkpoint"] = folder / "step=6.ckpt"
    if size == TASK_RANKS:
        from tests.distributed import exports, tasks  # which import this module

        results["exports"] = exports.run_all(size, strategy, folder)
        results["tasks"] = tasks.run_all(size, strategy, folder)
    if size > 1:
        last = int(torch.distributed.get_rank() == size - 1)
        results["refusals"] = [
            refusal(size, strategy, seed=last),
            refusal(size, strategy, graph=homogeneous(seed=last)),
            refusal(size, strategy, fanouts=[3, 2 + last]),
            refusal(size, strategy, graph=homogeneous(train=0)),
        ]
    return results


def plain_ddp(size, folder):
    return run_all(size, "ddp", folder)
