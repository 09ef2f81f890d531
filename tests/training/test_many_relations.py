"""Many target relations are taken together, with the results of taking them one by one."""

import pytest
import torch
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.distributed.world import World
from lightning_gnn.training import labelled, link
from lightning_gnn.training.metrics import finish_all, link_scores
from tests.helpers import datamodule, trainer

TYPES = ("a", "b", "c")
RELATIONS = [(TYPES[i % 2], f"r{i}", TYPES[i % 3]) for i in range(10)]


def many_relations():
    torch.manual_seed(0)
    return lg.Graph.from_tensors(
        {relation: torch.randint(30, (2, 40)) for relation in RELATIONS},
        x={name: torch.randn(30, 3 + i) for i, name in enumerate(TYPES)},
        edge_y={
            r: torch.rand(40) if i % 4 else torch.arange(40) % 3 for i, r in enumerate(RELATIONS)
        },
    )


@pytest.mark.filterwarnings("ignore:The evaluated seeds have one class")
@pytest.mark.parametrize(
    ("task", "module", "options"),
    [
        (lg.LinkTask, lg.LinkPredictor, {}),
        (lg.LinkTask, lg.LinkPredictor, {"scorer": "mlp"}),
        (lg.EdgeTask, lg.EdgePredictor, {}),
    ],
)
def test_losses_gradients_and_scores_are_those_of_the_loop(task, module, options, monkeypatch):
    data = datamodule(many_relations(), [2], 7, task=task(RELATIONS), eval_batch_size=25)
    model = module(data.schema, target=RELATIONS, hidden_size=4, num_layers=1, **options).eval()
    with torch.no_grad():
        for weight in model.heads.parameters():
            weight.normal_()
    batch = next(iter(data.train_dataloader()))

    def results():
        loss = model._loss(batch, evaluate=False)
        gradients = torch.autograd.grad(loss, list(model.parameters()))  # so none is unused
        return loss, gradients, trainer().test(model, data, verbose=False)

    together = results()
    for each in (link, labelled):
        monkeypatch.setattr(each, "FEW_TARGETS", len(RELATIONS))
    assert_close(together, results(), rtol=1e-5, atol=1e-6)


def test_one_gather_joins_the_ranks_scores_of_all_targets(monkeypatch):
    def scored(*ranks):
        by_target = {target: link_scores([1]) for target in range(3)}
        for rank in ranks:
            for target in {0, rank}:  # one has seeds on both ranks, one on one, and one on none
                logits = torch.randn(8, generator=torch.Generator().manual_seed(rank + target))
                y, seed = (torch.arange(8) < 4).float(), torch.arange(8) % 4
                by_target[target].update(logits, y, seed, False)
        return by_target

    expected = finish_all(scored(0, 1))
    replies = [{target: each.state() for target, each in scored(1).items() if each.count}]
    monkeypatch.setattr(World, "current", lambda: World(0, 2))
    monkeypatch.setattr(World, "gather", lambda _, mine: [mine, replies.pop()])
    assert_close(finish_all(scored(0)), expected)
    assert list(expected) == [0, 1]
