"""Choosing the kernel for a draw of neighbours, and its keys."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.backend import as_pending
from lightning_gnn.kernels.cpu.neighbors import Spans, measure, sample_neighbors, take_from_spans
from lightning_gnn.kernels.cpu.ordered_sampling import sample_in_order, visible_spans, with_sources
from lightning_gnn.kernels.cpu.rng import derive_key
from lightning_gnn.kernels.interface import Draw, EdgeMask, EdgeOrder, PriorityKeys
from lightning_gnn.sampling.neighbors import Neighbors
from lightning_gnn.sampling.node_set import NodeSet, require_host
from lightning_gnn.sampling.state import BatchState

MAX_GPU_FANOUT = 1024  # without replacement: the kernels keep a node's choices in registers
_UNWEIGHTED = np.empty(0, np.float32)


class DrawOptions(NamedTuple):
    """The arguments of `SamplingContext.neighbors`."""

    fanout: int
    purpose: int | str = 0
    replace: bool = False
    weighted: bool = False
    latest: bool = False


def draw_independently(
    state: BatchState, nodes: NodeSet, relation: Relation, options: DrawOptions
) -> Neighbors:
    store = state.stores[relation]
    csc = (store.indptr, store.indices)
    fanout = options.fanout
    key = state.position.key(options.purpose, *relation)
    draw = Draw(fanout, options.replace and fanout > 0, key, options.latest)
    if fanout > MAX_GPU_FANOUT and (options.weighted or not options.replace):
        require_host(state.kernels, f"A fan-out above {MAX_GPU_FANOUT}")

    order, cutoffs, mask = _order_of(state, nodes, relation, options.weighted and fanout != 0)
    if order is not None and len(order.weights):
        require_host(state.kernels, "Sampling by both time and weight")
    if nodes.streams is not None:  # walkers, which are always on the host
        ids, pool, streams = nodes.ids.numpy(), state.pool, nodes.streams
        if order is None:
            arrays = sample_neighbors(*csc, ids, draw, pool, mask, streams)
        else:
            arrays = sample_in_order(*csc, order, ids, _array(cutoffs), draw, pool, mask, streams)
        pending = as_pending(arrays)
    elif order is None:
        pending = state.kernels.sample_neighbors(*csc, nodes.rows, draw, mask)
    else:
        pending = state.kernels.sample_in_order(*csc, order, nodes.rows, cutoffs, draw, mask)
    return Neighbors(nodes, relation, store, pending)


def draw_shared(
    state: BatchState, nodes: NodeSet, relation: Relation, options: DrawOptions, lifetime: int
) -> Neighbors:
    store = state.stores[relation]
    weights = _UNWEIGHTED
    if options.weighted and store.weights is not None:
        weights = store.weights
    if options.fanout == 0 or (options.fanout < 0 and len(weights) == 0):
        return draw_independently(state, nodes, relation, options)  # there is nothing to choose
    if options.fanout > MAX_GPU_FANOUT:
        require_host(state.kernels, f"A fan-out above {MAX_GPU_FANOUT}")

    position = state.position
    name = ("labor", options.purpose, relation[0])
    if position.epoch is None:
        priorities = PriorityKeys(weights, position.key(*name))
    else:
        # Each node changes its variate at a phase of its own, so few do at each step.
        period, phase = divmod(position.epoch * position.num_steps + position.step, lifetime)
        priorities = PriorityKeys(
            weights,
            key=derive_key(position.seed, *name, period),
            next_key=derive_key(position.seed, *name, period + 1),
            phase_key=derive_key(position.seed, *name, "phase"),
            moved=(phase << 32) // lifetime,
        )
    mask = state.edge_masks[relation]
    pending = state.kernels.sample_by_priority(
        store.indptr, store.indices, nodes.rows, options.fanout, priorities, mask
    )
    return Neighbors(nodes, relation, store, pending)


def count_edges(state: BatchState, nodes: NodeSet, relation: Relation) -> Tensor:
    require_host(state.kernels, "context.degrees")
    return torch.from_numpy(_spans(state, nodes, relation)[0].degrees)


def take_ranges(
    state: BatchState, nodes: NodeSet, relation: Relation, start: Tensor, stop: Tensor
) -> Neighbors:
    require_host(state.kernels, "context.neighbors_in_range")
    spans, order, mask = _spans(state, nodes, relation)
    degrees = spans.degrees
    firsts, stops = np.asarray(start), np.asarray(stop)
    are_ranges = (
        firsts.shape == stops.shape == degrees.shape
        and firsts.dtype.kind == stops.dtype.kind == "i"
        and ((firsts >= 0) & (firsts <= stops) & (stops <= degrees)).all()
    )
    if not are_ranges:
        raise InputError(
            f"context.neighbors_in_range takes an integer start and stop for each of the "
            f"{len(degrees)} nodes, with 0 <= start <= stop <= `context.degrees(nodes, relation)`."
        )
    store = state.stores[relation]
    ranges = (spans, firsts, (stops - firsts).astype(np.int64), mask, state.pool)
    if order is None:
        arrays = take_from_spans(store.indices, store.indptr.dtype, *ranges)
    else:
        slots = take_from_spans(order.positions, store.indptr.dtype, *ranges)
        arrays = with_sources(slots, store.indices, state.pool)
    return Neighbors(nodes, relation, store, as_pending(arrays))


def _spans(
    state: BatchState, nodes: NodeSet, relation: Relation
) -> tuple[Spans, EdgeOrder | None, EdgeMask]:
    """Of slots if there is an order, and otherwise of positions."""
    store, ids = state.stores[relation], nodes.ids.numpy()
    order, cutoffs, mask = _order_of(state, nodes, relation, weighted=False)
    if order is None:
        return measure(store.indptr, len(store.indices), ids, mask, state.pool), None, mask
    return visible_spans(store.indptr, order, ids, _array(cutoffs), mask, state.pool), order, mask


def _order_of(
    state: BatchState, nodes: NodeSet, relation: Relation, weighted: bool
) -> tuple[EdgeOrder | None, Tensor | None, EdgeMask]:
    """The order to draw in, if any; the cut-offs, if they apply; and the mask in that order."""
    ordered = state.messages.ordered(relation, nodes.times is not None, weighted)
    if ordered is None:
        return None, None, state.edge_masks[relation]
    hidden = state.hidden.get(relation)
    mask = ordered.mask(None if hidden is None else hidden.positions)
    return ordered.order, nodes.times if len(ordered.order.times) else None, mask


def _array(cutoffs: Tensor | None) -> np.ndarray | None:
    return None if cutoffs is None else cutoffs.numpy()
