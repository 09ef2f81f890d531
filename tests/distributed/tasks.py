"""The tasks beyond nodes, whose results must not depend on the number of ranks."""

import torch

import lightning_gnn as lg
from tests.distributed.scenarios import GLOBAL_BATCH, Trace, make_trainer
from tests.helpers import datamodule
from tests.tasks.graphs import collection, linked
from tests.tasks.test_anchors import with_tables

SPLIT = {"val": 0.15, "test": 0.15}


def cases():
    """By name: a graph, a task, its module and that module's options."""
    shared = lg.RandomNegatives(4, by="degree", shared=True)
    for kind, target in (("homogeneous", None), ("heterogeneous", ["buys", "similar"])):
        graph, options = linked(kind), {"target": target, "layer": "gcn"}
        yield f"link-{kind}", (graph, lg.LinkTask(target, negatives=2), lg.LinkPredictor, options)
        yield f"edge-{kind}", (graph, lg.EdgeTask(target, split=SPLIT), lg.EdgePredictor, options)
    task = lg.LinkTask("buys", negatives=shared, train=range(25), val=[30], test=[31, 40])
    yield "link-shared", (graph, task, lg.LinkPredictor, {"target": "buys", "scorer": "mlp"})
    graph, module = with_tables()[0], (lg.AnchorPredictor, {})
    options = {"max_positives": 2, "random_negatives": 3, "split": SPLIT}
    yield "anchor-in-batch", (graph, lg.AnchorTask(**options), *module)
    yield "anchor-apart", (graph, lg.AnchorTask(in_batch_negatives=False, **options), *module)
    yield "anchor-homogeneous-in-batch", (linked("homogeneous"), lg.AnchorTask(**options), *module)
    task = lg.GraphTask(train=range(25), val=[25, 26], test=[27, 28, 29])
    yield "graph", (collection(), task, lg.GraphPredictor, {"layer": "gin"})
    task = lg.NodeTask(inductive=True, fold=(1, 4))
    yield "inductive", (linked("heterogeneous"), task, lg.NodePredictor, {"layer": "gcn"})


CASES = [name for name, _ in cases()]


def train(size, strategy, folder, graph, task, module, options):
    root = {"root": folder / "graphs"} if isinstance(graph, list) else {}
    data = datamodule(graph, batch_size=GLOBAL_BATCH // size, task=task, **root)
    torch.manual_seed(0)
    model, trace = module(data.schema, hidden_size=8, **options), Trace()
    run = make_trainer(
        size, strategy, callbacks=trace, max_epochs=2, limit_train_batches=3, num_sanity_val_steps=0
    )
    run.fit(model, data)
    scores = {k: float(v) for k, v in run.callback_metrics.items() if "cooperation" not in k}
    return {
        "weights": model.state_dict(),
        "gradients": trace.gradients,
        "scores": scores | run.test(model, data, verbose=False)[0],
        "outputs": {},
        "seeds": trace.seeds,
    }


def run_all(size, strategy, folder):
    return {name: train(size, strategy, folder, *case) for name, case in cases()}
