"""Deduplication by first appearance.

A table with a slot per node takes each id's least position. A minimum is the same whichever atomic
comes first. Only the slots in use are ever written, so the table needs no clearing.
"""

import triton.language as tl

from lightning_gnn.kernels.cuda.jit import kernel, span


@kernel()
def reset_slots(ids: tl.tensor, table: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    i = span(BLOCK)
    tl.store(table + tl.load(ids + i, i < size, 0), 0x7FFFFFFF, i < size)


@kernel()
def claim_slots(ids: tl.tensor, table: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    i = span(BLOCK)
    tl.atomic_min(table + tl.load(ids + i, i < size, 0), i.to(tl.int32), i < size, sem="relaxed")


@kernel()
def mark_firsts(
    ids: tl.tensor, table: tl.tensor, marks: tl.tensor, size: tl.int64, BLOCK: tl.constexpr
) -> None:
    i = span(BLOCK)
    first = tl.load(table + tl.load(ids + i, i < size, 0), i < size, 0)
    tl.store(marks + i, (first == i).to(tl.int32), i < size)


@kernel()
def relabel(
    ids: tl.tensor,
    table: tl.tensor,
    ranks: tl.tensor,
    unique: tl.tensor,
    local: tl.tensor,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """`ranks` is the running sum of the marks."""
    i = span(BLOCK)
    node = tl.load(ids + i, i < size, 0)
    first = tl.load(table + node, i < size, 0)
    position = tl.load(ranks + first, i < size, 1) - 1
    tl.store(local + i, position, i < size)
    tl.store(unique + position, node, (i < size) & (first == i))
