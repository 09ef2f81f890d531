"""GAT's Triton kernels under the interpreter."""

import pytest
import torch

import lightning_gnn as lg
from lightning_gnn.kernels.device import open_device
from lightning_gnn.nn import attention
from lightning_gnn.sampling.adjacency import Adjacency
from tests.gpu import checks
from tests.helpers import homogeneous

pytestmark = checks.interpreted


@pytest.fixture
def gpu():
    return open_device(torch.device("cpu"))


@pytest.mark.parametrize(
    ("degrees", "width", "dtype", "shared", "options"),
    [
        ([], 4, torch.float32, False, {}),
        ([0, 0], 4, torch.float32, True, {}),
        ([0, 3, 0, 5, 1], 131, torch.float64, False, {}),
        ([0, 3, 0, 5, 1], 131, torch.float32, True, {"skips_loops": False}),
        ([1, 2] * 20, 1, torch.float64, True, {}),
        ([2, 12], 8, torch.float16, False, {"spread": 100}),
        ([2, 12], 8, torch.bfloat16, True, {}),
    ],
)
def test_outputs_and_gradients(gpu, degrees, width, dtype, shared, options):
    checks.check_attention(gpu, degrees, width, dtype, shared, **options)


def two_destinations(gpu):
    indptr, indices = torch.tensor([0, 2, 3]).int(), torch.tensor([2, 3, 0]).int()
    shapes = [(4, 2, 3), (2, 2, 3), (4, 2), (2, 2), (2, 2)]
    return attention.Inputs(*map(torch.randn, shapes)), Adjacency(indptr, indices, 4, triton=gpu)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_score_that_is_not_finite_has_torchs_effect(gpu, value):
    for device in (gpu, None):
        inputs, adjacency = two_destinations(device)
        inputs.as_source[3, 0] = inputs.as_own[1, 1] = value
        found = attention.attend(inputs, adjacency, True)
        expected = attention.attend_in_torch(inputs, adjacency, True)
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_second_derivative_is_an_error(gpu):
    inputs, adjacency = two_destinations(gpu)
    term = inputs.as_source.requires_grad_()
    out = attention.attend(inputs, adjacency, True).sum()
    (force,) = torch.autograd.grad(out, term, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        force.square().sum().backward()


def test_a_whole_fit_equals_the_cpus():
    graph = homogeneous(20, 40, train=8)
    found = checks.fit(graph, "gat", lg.Placement("device", "device"))
    checks.assert_same_fit(found, checks.fit(graph, "gat"))
