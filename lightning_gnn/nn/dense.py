"""Dense operations whose large CPU results reuse memory.

A first layer's activations are far above malloc's threshold for reuse, so with plain torch
operations a step spends as long in page faults as in its matrix products.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu import linear as linear_kernels
from lightning_gnn.private_apis import has_hooks

activations = BufferPool()
_LARGE = 1 << 18


def is_native(rows: Tensor) -> bool:
    """Whether the CPU kernels can take these rows."""
    return rows.is_cpu and rows.dim() == 2 and rows.dtype in (torch.float32, torch.float64)


class Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        if self.has_kernel_for(rows):
            return _Linear.apply(rows, self.weight, self.bias, False)
        return super().forward(rows)

    def has_kernel_for(self, rows: Tensor) -> bool:
        is_large = is_native(rows) and len(rows) * max(self.weight.shape) >= _LARGE
        fits = rows.dtype == self.weight.dtype and rows.shape[-1] == self.in_features
        return is_large and fits and not torch.is_autocast_enabled("cpu")


def can_fuse(activation: nn.Module) -> bool:
    """Whether a kernel may stand in for the module: it is a ReLU, and no hook would miss it."""
    return type(activation) is nn.ReLU and not has_hooks(activation)


def project(linear: nn.Module, rows: Tensor, activation: nn.Module | None) -> Tensor:
    """`activation(linear(rows))`, in one pass over the result where nobody could tell."""
    if activation is None:
        return linear(rows)
    if type(linear) is not Linear or has_hooks(linear) or not can_fuse(activation):
        return activation(linear(rows))
    if linear.has_kernel_for(rows):
        return _Linear.apply(rows, linear.weight, linear.bias, True)
    return linear(rows).relu_()


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for native rows."""
    if rows.numel() >= _LARGE and rows.dtype == weight.dtype:
        return _Linear.apply(rows, weight, None, False)
    return rows @ weight.T


def project_heads(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Map native rows of [count, heads, in] by weights of [heads, out, in], and join the heads."""
    if rows.numel() >= _LARGE and rows.dtype == weight.dtype:
        return _HeadLinear.apply(rows, weight, bias)
    return torch.einsum("nhi,hoi->nho", rows, weight).flatten(1) + bias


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
        linear_kernels.forward(*given, relu, out.numpy(), torch.get_num_threads())
        ctx.save_for_backward(rows, weight, out if relu else None)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        rows, weight, relu_output = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if torch.is_grad_enabled():  # `create_graph=True`, so autograd must see these steps
            if relu_output is not None:
                grad = grad * (relu_output > 0)
            return grad @ weight, grad.T @ rows, grad.sum(0) if needs[2] else None, None
        for_rows = activations.tensor(rows.shape, rows.dtype) if needs[0] else None
        for_weight, for_bias = linear_kernels.backward(
            as_array(grad),
            as_array(rows),
            as_array(weight),
            None if relu_output is None else as_array(relu_output),
            None if for_rows is None else as_array(for_rows),
            threads=torch.get_num_threads(),
        )
        return (
            for_rows,
            torch.from_numpy(for_weight),
            torch.from_numpy(for_bias) if needs[2] else None,
            None,
        )


class _HeadLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = activations.tensor((len(rows), len(bias)), rows.dtype)
        given = as_array(rows), as_array(weight), as_array(bias)
        linear_kernels.forward_by_head(*given, out.numpy(), torch.get_num_threads())
        ctx.save_for_backward(rows, weight)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        rows, weight = ctx.saved_tensors
        by_head = grad.unflatten(1, weight.shape[:2])
        if torch.is_grad_enabled():  # `create_graph=True`
            for_rows = torch.einsum("nho,hoi->nhi", by_head, weight)
            return for_rows, torch.einsum("nho,nhi->hoi", by_head, rows), grad.sum(0)
        for_rows = activations.tensor(rows.shape, rows.dtype)
        given = as_array(by_head), as_array(rows), as_array(weight)
        for_weight = linear_kernels.backward_by_head(
            *given, for_rows.numpy(), torch.get_num_threads()
        )
        return for_rows, torch.from_numpy(for_weight), grad.sum(0)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.mark_dirty(rows.relu_())
        ctx.save_for_backward(rows)
        ctx.set_materialize_grads(False)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        if torch.is_grad_enabled():  # `create_graph=True`
            return grad * (ctx.saved_tensors[0] > 0)
        out = activations.tensor(grad.shape, grad.dtype)
        backward = torch.ops.aten.threshold_backward.grad_input
        return backward(grad, ctx.saved_tensors[0], 0, grad_input=out)
