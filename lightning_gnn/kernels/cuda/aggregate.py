"""Weighted sums over CSC. The backward pass is the same sum over the transpose, with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_gnn.kernels.cuda.jit import kernel, span
from lightning_gnn.kernels.device import Device


def sum_sources(
    device: Device,
    h: Tensor,
    indptr: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    scale: Tensor | None,
) -> Tensor:
    """`out[d] = scale[d] * sum(weights[e] * h[indices[e]])`, summed in float32 or wider."""
    size, width = len(indptr) - 1, h.shape[1]
    out = device.empty((size, width), h.dtype)
    if not len(indices) or not out.numel():
        return out.zero_()
    columns = min(triton.next_power_of_2(width), 128)
    rows = min(2048 // columns, 64)
    device.launch(
        sum_rows,
        (triton.cdiv(size, rows), triton.cdiv(width, columns)),
        h.contiguous(),
        indptr,
        indices,
        h if weights is None else weights.contiguous(),
        h if scale is None else scale.contiguous(),
        out,
        size,
        WEIGHTED=weights is not None,
        SCALED=scale is not None,
        WIDE=h.dtype == torch.float64,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


def spread_to_sources(
    device: Device,
    grad: Tensor,
    indptr: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    scale: Tensor | None,
    num_src: int,
) -> Tensor:
    """The gradient of `sum_sources` with respect to `h`. Nothing here waits for the device."""
    sources, order = indices.sort(stable=True)
    nodes = torch.arange(num_src + 1, dtype=sources.dtype, device=sources.device)
    by_source = torch.searchsorted(sources, nodes, out_int32=True)
    dst = torch.searchsorted(indptr, order.to(indptr.dtype), right=True, out_int32=True) - 1
    factors = None if weights is None else weights[order]
    if scale is not None:
        factors = scale[dst] if factors is None else factors * scale[dst]
    return sum_sources(device, grad, by_source, dst, factors, None)


@kernel("h", "out")
def sum_rows(
    h: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    size: tl.int64,
    WEIGHTED: tl.constexpr,
    SCALED: tl.constexpr,
    WIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dst = span(ROWS)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = column < WIDTH
    edge, stop = tl.load(indptr + dst, dst < size, 0), tl.load(indptr + dst + 1, dst < size, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float64 if WIDE else tl.float32)
    left = tl.max(stop - edge)
    while left > 0:
        live = edge < stop
        src = tl.load(indices + edge, live, 0).to(tl.int64)
        row = tl.load(h + src[:, None] * WIDTH + column, live[:, None] & inside, 0).to(total.dtype)
        if WEIGHTED:
            row *= tl.load(weights + edge, live, 0).to(total.dtype)[:, None]
        total += row
        edge += 1
        left -= 1
    if SCALED:
        total *= tl.load(scale + dst, dst < size, 0).to(total.dtype)[:, None]
    tl.store(out + dst[:, None] * WIDTH + column, total, (dst < size)[:, None] & inside)
