"""Dense operations whose large CPU results reuse memory.

A first layer's activations are far above malloc's threshold for reuse, so with plain torch
operations a step spends as long in page faults as in its matrix products.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightning_gnn.kernels.buffers import BufferPool

activations = BufferPool()
_LARGE = 1 << 20


def is_native(rows: Tensor) -> bool:
    """Whether the CPU kernels can take these rows."""
    return rows.is_cpu and rows.dim() == 2 and rows.dtype in (torch.float32, torch.float64)


class Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        large = is_native(rows) and len(rows) * max(self.weight.shape) >= _LARGE
        if large and not torch.is_autocast_enabled("cpu"):
            return _Linear.apply(rows, self.weight, self.bias)
        return super().forward(rows)


def relu_(rows: Tensor) -> Tensor:
    return _Relu.apply(rows) if is_native(rows) and rows.numel() >= _LARGE else rows.relu_()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.set_materialize_grads(False)
        out = activations.tensor((len(rows), len(weight)), rows.dtype)
        if bias is None:
            return torch.mm(rows, weight.T, out=out)
        return torch.addmm(bias, rows, weight.T, out=out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            torch.mm(grad, weight, out=activations.tensor(rows.shape, rows.dtype))
            if for_rows
            else None,
            grad.T @ rows if for_weight else None,
            grad.sum(0) if for_bias else None,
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
