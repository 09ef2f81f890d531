"""Sampling by time and by weight, through an `EdgeOrder`. No draw visits all of a node's edges.

Here an `EdgeMask` is of slots. The edges before a cut-off are then a prefix, and so are those
without weight, so both samplers narrow each node's span by a binary search.
"""

import numpy as np

from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.edge_order import count_below_each, read_ahead
from lightning_gnn.kernels.cpu.neighbors import (
    SampledArrays,
    Spans,
    apply_mask,
    draw_uniformly,
    lay_out,
    measure,
    read_ranks,
    take_from_spans,
)
from lightning_gnn.kernels.cpu.weighted import draw_ranks
from lightning_gnn.kernels.interface import CUTOFF_STRIDE, NO_MASK, Draw, EdgeMask, EdgeOrder


def sample_in_order(
    indptr: np.ndarray,
    indices: np.ndarray,
    order: EdgeOrder,
    frontier: np.ndarray,
    cutoffs: np.ndarray | None,
    draw: Draw,
    pool: BufferPool,
    edge_mask: EdgeMask = NO_MASK,
    streams: np.ndarray | None = None,
) -> SampledArrays:
    """As `Kernels.sample_in_order`. With `streams`, a row draws by its entry in place of its id."""
    streams = frontier if streams is None else streams.view(np.int64)
    if cutoffs is not None:
        streams = streams + cutoffs * CUTOFF_STRIDE
    spans = visible_spans(indptr, order, frontier, cutoffs, edge_mask, pool)
    if len(order.sums):
        offsets, total = lay_out(spans.degrees, draw.fanout, draw.replace, pool)
        ranks = pool.array(total, indptr.dtype)
        draw_ranks(order, spans, offsets, streams, draw, edge_mask, ranks)
        slots = read_ranks(order.positions, spans, offsets, ranks, edge_mask, pool)
    elif draw.latest and draw.fanout >= 0:
        counts = np.minimum(spans.degrees, draw.fanout)
        firsts = spans.degrees - counts
        slots = take_from_spans(
            order.positions, indptr.dtype, spans, firsts, counts, edge_mask, pool
        )
    else:
        slots = draw_uniformly(order.positions, indptr.dtype, spans, streams, draw, edge_mask, pool)
    return with_sources(slots, indices, pool)


def visible_spans(
    indptr: np.ndarray,
    order: EdgeOrder,
    frontier: np.ndarray,
    cutoffs: np.ndarray | None,
    edge_mask: EdgeMask,
    pool: BufferPool,
) -> Spans:
    """Each node's slots, less those from its cut-off on and the leading ones without weight."""
    starts, sizes, _, _ = measure(indptr, len(order.positions), frontier, NO_MASK, pool)
    if cutoffs is not None:
        count_below_each(order.times, starts, sizes, cutoffs, sizes)
    if len(order.sums):
        # Floats from 0 are in the order of their bits. Most nodes need no search.
        bits = order.sums.view(np.int64)
        weightless = np.where(bits.take(starts, mode="clip") == 0, sizes, 0)
        count_below_each(bits, starts, weightless, np.ones_like(starts), weightless)
        starts += weightless
        sizes -= weightless
    return apply_mask(starts, sizes, edge_mask, pool)


def with_sources(slots: SampledArrays, indices: np.ndarray, pool: BufferPool) -> SampledArrays:
    """From a draw of slots, whose "neighbors" were read from the order and so are positions."""
    positions = slots.neighbors
    neighbors = pool.array(len(positions), indices.dtype)
    read_ahead(indices, positions, neighbors)
    return SampledArrays(slots.indptr, positions, neighbors, slots.degrees)
