"""The CUDA hand-over: its order of calls against a stand-in, and for real where there is a GPU."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

from lightning_gnn.features.transfer import CudaTransfer
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.loading.loader import Loader, Passes
from tests.helpers import GRAPHS, batch_tensors, datamodule, homogeneous, predictor, trainer


def test_copies_run_on_the_side_stream_and_are_guarded(monkeypatch):
    calls, current = [], ["compute"]

    class Stream:
        def __init__(self, name):
            self.name = name if isinstance(name, str) else "side"

        def record_event(self):
            calls.append(("record", self.name))
            return f"event of {self.name}"

        def wait_event(self, event):
            calls.append(("wait", self.name, event))

    @contextmanager
    def use(stream):
        current.append(stream.name)
        yield
        current.pop()

    def to(tensor, device, non_blocking):
        calls.append(("copy", current[-1], non_blocking, tensor.data_ptr() in pinned))
        return tensor.clone()

    def allocate(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        pinned[tensor.data_ptr()] = tensor
        return tensor

    pinned, guarded = {}, []
    batch = next(iter(datamodule(homogeneous()).train_dataloader()))
    batch.x = allocate(None, batch.x.shape, batch.x.dtype).copy_(batch.x)
    plain_to = torch.Tensor.to
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream(current[-1]))
    monkeypatch.setattr(CudaTransfer, "allocate", allocate)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: t.data_ptr() in pinned)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: guarded.append((id(t), s.name)))
    monkeypatch.setattr(torch.Tensor, "to", lambda t, *a, **k: (to if k else plain_to)(t, *a, **k))

    receive = CudaTransfer(BufferPool(), torch.device("cpu")).send(batch)
    assert set(calls[:-1]) == {("copy", "side", True, True)}
    assert calls[-1] == ("record", "side")
    moved = receive()
    assert calls[-1] == ("wait", "compute", "event of side")
    assert len(guarded) == len(calls) - 2
    for tensor in (moved.x, moved.y, moved.input_ids, *(b.adjacency.indices for b in moved.blocks)):
        assert (id(tensor), "compute") in guarded
    assert all(map(torch.equal, batch_tensors(moved), batch_tensors(batch)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", GRAPHS)
def test_overlapped_batches_equal_those_on_the_host(kind):
    host = datamodule(GRAPHS[kind](), batch_size=2, prefetch=4).predict_dataloader()
    runtime = replace(host.runtime(), device=torch.device("cuda", 0))
    copies = []
    for batch in Loader(host.plan, lambda: runtime, Passes()):
        assert batch.to("cuda").blocks[0] is batch.blocks[0]
        torch.cuda._sleep(5_000_000)  # the model lags, so the batch is dropped before it is read
        copies.append([tensor.clone() for tensor in batch_tensors(batch)])
    for tensors, expected in zip(copies, host, strict=True):
        assert all(t.is_cuda and t.cpu().equal(e) for t, e in zip(tensors, batch_tensors(expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["sage", "gcn", "gat", "gin"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_fit_on_a_gpu(layer, precision):
    data = datamodule(GRAPHS["heterogeneous"]())
    run = trainer(accelerator="gpu", devices=1, precision=precision)
    run.fit(predictor(data, layer), data)
    assert run.callback_metrics["val/loss"].isfinite()
