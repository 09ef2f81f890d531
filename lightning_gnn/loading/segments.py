"""Reducing rows by group."""

import torch
from torch import Tensor

from lightning_gnn.errors import check_choice


def reduce_rows(rows: Tensor, groups: Tensor, count: int, reduce: str) -> Tensor:
    """A row for each of `count` groups; zeros for an empty one."""
    check_choice("reduce", reduce, ("mean", "sum", "max"))
    trailing = [1] * (rows.dim() - 1)
    if reduce == "max":
        spread = groups.view(-1, *trailing).expand_as(rows)
        out = rows.new_zeros(count, *rows.shape[1:])
        return out.scatter_reduce(0, spread, rows, "amax", include_self=False)
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))  # half precision loses sums
    total = wide.new_zeros(count, *rows.shape[1:]).index_add(0, groups, wide)
    if reduce == "mean":
        sizes = groups.new_zeros(count).index_add(0, groups, torch.ones_like(groups))
        total = total / sizes.clamp(min=1).view(-1, *trailing)
    return total.to(rows.dtype) if rows.is_floating_point() else total
