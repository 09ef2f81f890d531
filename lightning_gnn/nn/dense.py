"""Dense operations whose large CPU results reuse memory.

A first layer's activations are far above malloc's threshold for reuse, so with plain torch
operations a step spends as long in page faults as in its matrix products.
"""

from collections.abc import Sequence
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
            return _Linear.apply(self.weight, self.bias, False, rows)
        return super().forward(rows)

    def has_kernel_for(self, *parts: Tensor) -> bool:
        """For rows whose columns are in one or more parts."""
        if not all(is_native(part) and part.dtype == self.weight.dtype for part in parts):
            return False
        is_large = len(parts[0]) * max(self.weight.shape) >= _LARGE
        fits = sum(part.shape[1] for part in parts) == self.in_features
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
        return _Linear.apply(linear.weight, linear.bias, True, rows)
    return linear(rows).relu_()


def project_joined(
    linear: nn.Module, left: Tensor, right: Tensor, activation: nn.Module | None
) -> Tensor:
    """`project` of two matrices side by side, which are not copied into one if they are large."""
    if type(linear) is not Linear or has_hooks(linear) or not linear.has_kernel_for(left, right):
        return project(linear, torch.cat([left, right], 1), activation)
    is_fused = activation is not None and can_fuse(activation)
    out = _Linear.apply(linear.weight, linear.bias, is_fused, left, right)
    return out if is_fused or activation is None else activation(out)


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for native rows."""
    if rows.numel() >= _LARGE and rows.dtype == weight.dtype:
        return _Linear.apply(weight, None, False, rows)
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
    """The input's columns come in one or more parts."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor | None, relu: bool, *parts: Tensor
    ) -> Tensor:
        out = activations.tensor((len(parts[0]), len(weight)), weight.dtype)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if linear_kernels.is_faster_than_torch(len(out), weight.numel()):
            given = [as_array(part) for part in parts], as_array(weight), as_array(bias)
            linear_kernels.forward(*given, relu, out.numpy(), torch.get_num_threads())
        else:
            total = bias
            for part, columns in zip(parts, weight.split([part.shape[1] for part in parts], 1)):
                total = torch.addmm(total, part, columns.T, out=out)
            if relu:
                out.relu_()
        ctx.save_for_backward(weight, out if relu else None, *parts)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        weight, relu_output, *parts = ctx.saved_tensors
        is_recorded = torch.is_grad_enabled()  # `create_graph=True`, so autograd must see each step
        for_rows = None
        if any(needs[3:]) and not is_recorded:
            for_rows = activations.tensor((len(grad), weight.shape[1]), grad.dtype)
        if linear_kernels.is_faster_than_torch(len(grad), weight.numel()) and not is_recorded:
            arrays = linear_kernels.backward(
                as_array(grad),
                [as_array(part) for part in parts],
                as_array(weight),
                None if relu_output is None else as_array(relu_output),
                None if for_rows is None else as_array(for_rows),
                threads=torch.get_num_threads(),
            )
            for_weight, for_bias = map(torch.from_numpy, arrays)
        else:
            if relu_output is not None:
                grad = _through_relu(grad, relu_output)
            for_weight, for_bias = torch.cat([grad.T @ part for part in parts], 1), grad.sum(0)
            if any(needs[3:]):
                for_rows = grad @ weight if is_recorded else torch.mm(grad, weight, out=for_rows)
        for_parts: Sequence[Tensor | None] = [for_rows] * len(parts)
        if for_rows is not None and len(parts) > 1:
            for_parts = for_rows.split([part.shape[1] for part in parts], 1)
        return for_weight, for_bias if needs[1] else None, None, *for_parts


class _HeadLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = activations.tensor((len(rows), len(bias)), rows.dtype)
        if linear_kernels.is_faster_than_torch(len(rows), weight.numel()):
            given = as_array(rows), as_array(weight), as_array(bias)
            linear_kernels.forward_by_head(*given, out.numpy(), torch.get_num_threads())
        else:
            heads = zip(bias.chunk(len(weight)), rows.unbind(1), weight, out.chunk(len(weight), 1))
            for own_bias, own_rows, matrix, own_out in heads:
                torch.addmm(own_bias, own_rows, matrix.T, out=own_out)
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
        if not linear_kernels.is_faster_than_torch(len(rows), weight.numel()):
            for head, matrix in enumerate(weight):
                torch.mm(by_head[:, head], matrix, out=for_rows[:, head])
            products = [by_head[:, head].T @ rows[:, head] for head in range(len(weight))]
            return for_rows, torch.stack(products), grad.sum(0)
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
        return _through_relu(grad, ctx.saved_tensors[0])


def _through_relu(grad: Tensor, output: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # `create_graph=True`
        return grad * (output > 0)
    out = activations.tensor(grad.shape, grad.dtype)
    return torch.ops.aten.threshold_backward.grad_input(grad, output, 0, grad_input=out)
