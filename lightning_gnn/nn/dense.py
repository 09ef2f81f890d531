"""Dense operations whose large CPU results reuse memory.

A first layer's activations are far above malloc's threshold for reuse, so with plain torch
operations a step spends as long in page faults as in its matrix products.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu import linear

activations = BufferPool()
_LARGE = 1 << 18


def is_native(rows: Tensor) -> bool:
    """Whether the CPU kernels can take these rows."""
    return rows.is_cpu and rows.dim() == 2 and rows.dtype in (torch.float32, torch.float64)


class Linear(nn.Linear):
    relu = False  # whether one follows at once

    def forward(self, rows: Tensor) -> Tensor:
        large = is_native(rows) and len(rows) * max(self.weight.shape) >= _LARGE
        fitting = rows.dtype == self.weight.dtype and rows.shape[-1] == self.in_features
        if large and fitting and not torch.is_autocast_enabled("cpu"):
            return _Linear.apply(rows, self.weight, self.bias, self.relu)
        return super().forward(rows).relu_() if self.relu else super().forward(rows)


def relu_(rows: Tensor) -> Tensor:
    return _Relu.apply(rows) if is_native(rows) and rows.numel() >= _LARGE else rows.relu_()


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        out = activations.tensor((len(rows), len(weight)), rows.dtype)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        given = as_array(rows), as_array(weight), as_array(bias)
        linear.forward(*given, relu, out.numpy(), torch.get_num_threads())
        ctx.save_for_backward(rows, weight, out if relu else None)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        rows, needs = ctx.saved_tensors[0], ctx.needs_input_grad
        for_rows = activations.tensor(rows.shape, rows.dtype) if needs[0] else None
        given: Any = (t if t is None else as_array(t) for t in (grad, *ctx.saved_tensors, for_rows))
        for_weight, for_bias = linear.backward(*given, threads=torch.get_num_threads())  # type: ignore[misc]
        return (
            for_rows,
            torch.from_numpy(for_weight),
            torch.from_numpy(for_bias) if needs[2] else None,
            None,
        )


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.mark_dirty(rows.relu_())
        ctx.save_for_backward(rows)
        ctx.set_materialize_grads(False)
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        out = activations.tensor(grad.shape, grad.dtype)
        backward = torch.ops.aten.threshold_backward.grad_input
        return backward(grad, ctx.saved_tensors[0], 0, grad_input=out)
