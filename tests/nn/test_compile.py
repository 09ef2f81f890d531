import lightning as L
import pytest
import torch
import torch_geometric.nn as pyg
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import lightning_gnn as lg
from tests.helpers import datamodule, heterogeneous, homogeneous, predictor, trainer


@pytest.fixture
def counter():
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convs = torch.nn.ModuleList([lg.nn.GCNConv(6, 8), pyg.SAGEConv(8, 3)])

    def forward(self, batch):
        h = batch.x
        for conv, block in zip(self.convs, batch.blocks):
            h = conv(block.inputs(h), block.edge_index).tanh()
        return batch.mean((batch.outputs(h) - batch.y[:, None]).square())


def test_an_own_model_compiles_for_the_first_batches_only(counter):
    plain, model, counts = Mixed(), Mixed(), []
    compiled = torch.compile(model, backend=counter)
    for batch in datamodule(homogeneous(train=96)).train_dataloader():
        for each in (plain, compiled):
            each(batch).backward()
        counts.append(counter.frame_count)
    assert_close(*([weight.grad for weight in each.parameters()] for each in (plain, model)))
    assert counter.op_count and counts[3] == counts[-1] < 8


def test_a_ready_module_trains_alike(counter):
    class Counts(L.Callback):
        def on_train_epoch_end(self, *_):
            counts.append(counter.frame_count)

    data, counts = datamodule(heterogeneous()), []
    plain, model = (predictor(data, "gat", featureless="sparse") for _ in range(2))
    trainer(max_epochs=3).fit(plain, data)
    trainer(max_epochs=3, callbacks=[Counts()]).fit(torch.compile(model, backend=counter), data)
    assert_close(plain.state_dict(), model.state_dict())
    assert counter.op_count and counts[0] == counts[-1]
