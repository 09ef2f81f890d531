"""A stable counting sort by owner, without atomics: count by program, sum, then place."""

import triton.language as tl

from lightning_gnn.kernels.cuda.jit import GOLDEN, below, kernel, mix, span, unsigned


@kernel()
def count_owners(
    ids: tl.tensor,
    bounds: tl.tensor,
    turns: tl.tensor,
    counts: tl.tensor,
    size: tl.int64,
    rank: tl.int64,
    ranks: tl.int64,
    shift: tl.int64,
    BY_HASH: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """An id's turn is its bucket's place: this rank first, then the others in order."""
    i, bucket = span(BLOCK), tl.arange(0, RANKS)
    node = tl.load(ids + i, i < size, 0) >> shift
    if BY_HASH:
        owner = below(mix(unsigned(node) * GOLDEN), ranks)
    else:
        inner = (bucket > 0) & (bucket < ranks)
        passed = inner[None, :] & (node[:, None] >= tl.load(bounds + bucket, inner, 0)[None, :])
        owner = tl.sum(passed.to(tl.int64), 1)
    turn = tl.where(owner == rank, 0, owner + (owner < rank).to(tl.int64)).to(tl.int32)
    tl.store(turns + i, turn, i < size)
    member = (turn[:, None] == bucket[None, :]) & (i < size)[:, None]
    cell = bucket * tl.num_programs(0) + tl.program_id(0)
    tl.store(counts + cell, tl.sum(member.to(tl.int32), 0), bucket < ranks)


@kernel()
def place_ids(
    ids: tl.tensor,
    turns: tl.tensor,
    ends: tl.tensor,
    ordered: tl.tensor,
    places: tl.tensor,
    size: tl.int64,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """`ends` is the running sum of the counts."""
    i = span(BLOCK)
    turn = tl.load(turns + i, i < size, -1)
    member = (turn[:, None] == tl.arange(0, RANKS)[None, :]).to(tl.int32)
    # This id and those after it in its bucket, within this program.
    to_end = tl.sum(member * (tl.sum(member, 0)[None, :] - tl.cumsum(member, 0) + 1), 1)
    place = tl.load(ends + turn * tl.num_programs(0) + tl.program_id(0), i < size, 0) - to_end
    tl.store(places + i, place, i < size)
    tl.store(ordered + place, tl.load(ids + i, i < size, 0), i < size)
