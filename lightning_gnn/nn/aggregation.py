"""Sums over a block's edges, with no feature row for each edge, forward or backward."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_gnn.features.column import Column
from lightning_gnn.kernels.cpu.aggregate import spread_to_sources, sum_sources
from lightning_gnn.kernels.device import Device
from lightning_gnn.nn.dense import activations, is_native
from lightning_gnn.sampling.adjacency import Adjacency

# A column that is still lazy is summed straight from its store, and never gathered.
Rows = Tensor | Column


def dense(rows: Rows) -> Tensor:
    return rows.read(activations.tensor) if isinstance(rows, Column) else rows


def aggregate(
    h: Rows,
    adjacency: Adjacency,
    scale: Tensor | None = None,
    weights: Tensor | None = None,
    beside: Rows | None = None,
) -> Tensor:
    """`scale[d] * sum(weights[e] * h[source of e])` over each destination d's edges.

    `beside` has a row for each destination, which is joined to the right of its sum.
    """
    if (carry := adjacency.carry) is not None:
        total = aggregate(h, replace(adjacency, carry=None), None, weights)
        carry["sum"] = carry.get("sum", 0) + total.to(torch.promote_types(total.dtype, torch.float))
        return _finished(carry["sum"], scale, beside, total.dtype)
    gpu = adjacency.triton
    source, indices = (dense(h), adjacency.indices) if gpu else _source(h, adjacency)
    learned = any(factor is not None and factor.requires_grad for factor in (scale, weights))
    if gpu or learned or not is_native(source):
        if gpu and gpu.device == source.device and not learned:
            total = _TritonAggregate.apply(source, gpu, adjacency.indptr, indices, weights, scale)
            return _finished(total, None, beside, total.dtype)
        total = bag_sums(source, indices, adjacency.indptr, weights)
        return _finished(total, scale, beside, total.dtype)
    factors = [_factor(factor, source.dtype) for factor in (weights, scale)]
    arrays = (adjacency.indptr.numpy(), indices.numpy(), *factors)
    own = None if beside is None else dense(beside)
    if own is not None and _is_prefix(own, source):
        # Through the slice, autograd would pad its gradient to the size of all sources.
        return _Aggregate.apply(source, own.detach(), True, arrays)
    return _Aggregate.apply(source, own, False, arrays)


def bag_sums(h: Tensor, indices: Tensor, indptr: Tensor, weights: Tensor | None) -> Tensor:
    """The same sums on any device and dtype, with gradients for `weights` too."""
    if not len(indices):
        # Still tied to the inputs, so that every rank has the same autograd graph.
        zero = h[:0].sum(0) if weights is None else h[:0].sum(0) + weights.sum().to(h.dtype)
        return zero.repeat(len(indptr) - 1, 1)
    # CUDA has no bfloat16 gradient for the weights, and attention is better summed wide anyway.
    wide = weights is not None and weights.requires_grad
    dtype = torch.promote_types(h.dtype, torch.float32) if wide else h.dtype
    total = F.embedding_bag(
        indices,
        h.to(dtype).contiguous(),
        indptr.to(indices.dtype),
        mode="sum",
        per_sample_weights=None if weights is None else weights.to(dtype),
        include_last_offset=True,
    )
    return total.to(h.dtype)


def _finished(
    total: Tensor, scale: Tensor | None, beside: Rows | None, dtype: torch.dtype
) -> Tensor:
    total = (total if scale is None else total * scale.to(total.dtype)[:, None]).to(dtype)
    return total if beside is None else torch.cat([total, dense(beside)], dim=1)


def _source(h: Rows, adjacency: Adjacency) -> tuple[Tensor, Tensor]:
    """A matrix, and each edge's row in it."""
    if isinstance(h, Column) and h.is_lazy and h.is_direct and h.index is not None:
        assert isinstance(h.storage, Tensor)
        if is_native(h.storage):
            return h.storage, Column(h.index, adjacency.indices).read(activations.tensor)
    return dense(h), adjacency.indices


def _factor(values: Tensor | None, dtype: torch.dtype) -> np.ndarray:
    return (torch.empty(0) if values is None else values).to(dtype).contiguous().numpy()


def _is_prefix(part: Tensor, whole: Tensor) -> bool:
    same_memory = part.data_ptr() == whole.data_ptr() and part.stride() == whole.stride()
    edges = part.grad_fn.next_functions if part.grad_fn else ()
    sliced = whole.grad_fn is not None and edges == ((whole.grad_fn, whole.output_nr),)
    return sliced and same_memory and part._base is not None and part.shape[1:] == whole.shape[1:]


class _TritonAggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, gpu: Device, *edges: Any) -> Tensor:
        from lightning_gnn.kernels.cuda import aggregate

        ctx.gpu, ctx.num_src, ctx.spread = gpu, len(h), aggregate.spread_to_sources
        ctx.save_for_backward(*edges)
        ctx.set_materialize_grads(False)
        return aggregate.sum_sources(gpu, h, *edges)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        out = None if grad is None else ctx.spread(ctx.gpu, grad, *ctx.saved_tensors, ctx.num_src)
        return out, None, None, None, None, None


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, beside: Tensor | None, is_prefix: bool, arrays: tuple[np.ndarray, ...]
    ) -> Tensor:
        ctx.arrays, ctx.shape, ctx.is_prefix = arrays, h.shape, is_prefix
        ctx.set_materialize_grads(False)
        indptr, indices, weights, scale = arrays
        width = h.shape[1]
        extra = 0 if beside is None else beside.shape[1]
        out = activations.tensor((len(indptr) - 1, width + extra), h.dtype)
        rows, threads = h.detach().contiguous().numpy(), torch.get_num_threads()
        sum_sources(rows, indptr, indices, weights, scale, out.numpy(), threads)
        if beside is not None:
            out[:, width:] = beside
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        for_h, for_beside = ctx.needs_input_grad[:2]
        width, out = ctx.shape[1], None
        if for_h:
            indptr, indices, weights, scale = ctx.arrays
            out = activations.tensor(ctx.shape, grad.dtype)
            rows, threads = grad.detach().contiguous().numpy(), torch.get_num_threads()
            spread_to_sources(rows, indptr, indices, weights, scale, out.numpy(), threads)
            if ctx.is_prefix:
                out[: len(grad)] += grad[:, width:]
        return out, grad[:, width:] if for_beside else None, None, None
