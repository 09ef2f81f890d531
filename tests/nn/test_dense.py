"""Large linear maps by either BLAS, whatever the processor, against torch's own operations."""

import pytest
import torch
from torch.testing import assert_close

from lightning_gnn.kernels.cpu import linear as linear_kernels
from lightning_gnn.nn import dense


@pytest.fixture(autouse=True, params=[True, False], ids=["numpy", "torch"])
def _blas(request, monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 1)
    monkeypatch.setattr(linear_kernels, "_TILE", 8)
    monkeypatch.setattr(linear_kernels, "is_faster_than_torch", lambda *_: request.param)


def assert_same_derivatives(found, expected, inputs):
    assert_close(found, expected)
    for create_graph in (False, True):
        gradients = [
            torch.autograd.grad(
                out.pow(3).sum(), inputs, retain_graph=True, create_graph=create_graph
            )
            for out in (found, expected)
        ]
        assert_close(*gradients)
    assert_close(*(torch.autograd.grad(each[0].square().sum(), inputs) for each in gradients))


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("activation", [None, torch.nn.ReLU(), torch.nn.Tanh()], ids=str)
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_linear_map(activation, is_joined):
    linear, left, right = dense.Linear(7, 4).double(), random(37, 3), random(37, 4)
    rows = torch.cat([left, right], 1)
    if is_joined:
        found = dense.project_joined(linear, left, right, activation)
    else:
        found = dense.project(linear, rows, activation)
    expected = (activation or torch.nn.Identity())(rows @ linear.weight.T + linear.bias)
    assert_same_derivatives(found, expected, [left, right, *linear.parameters()])


def test_a_map_for_each_head():
    rows, weight, bias = random(37, 2, 5), random(2, 3, 5), random(6)
    expected = torch.einsum("nhi,hoi->nho", rows, weight).flatten(1) + bias
    assert_same_derivatives(dense.project_heads(rows, weight, bias), expected, [rows, weight, bias])
