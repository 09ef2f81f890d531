"""Choosing the kernel for a draw of neighbours, and its keys."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.backend import as_pending
from lightning_gnn.kernels.cpu.neighbors import edges_in_ranges, measure, sample_neighbors
from lightning_gnn.kernels.cpu.pairs import expand
from lightning_gnn.kernels.cpu.priority_sampling import NO_CUTOFFS, sample_by_priority
from lightning_gnn.kernels.cpu.rng import derive_key
from lightning_gnn.kernels.interface import BY_EDGE, BY_SOURCE, BY_TIME, Cutoffs, PriorityKeys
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
    mask = state.edge_masks[relation]
    key = state.position.key(options.purpose, *relation)
    weights = _weights(state, relation, options)
    cutoffs = cutoffs_of(state, nodes, relation)
    fanout, replace = options.fanout, options.replace
    if fanout > MAX_GPU_FANOUT and not replace:
        require_host(state.kernels, f"A fan-out above {MAX_GPU_FANOUT}")

    is_uniform = fanout == 0 or (len(weights) == 0 and len(cutoffs.times) == 0)
    priorities = PriorityKeys(BY_TIME if options.latest else BY_EDGE, weights, key)
    if is_uniform and nodes.streams is None:
        pending = state.kernels.sample_neighbors(*csc, nodes.rows, fanout, replace, key, mask)
    elif is_uniform:
        ids = nodes.ids.numpy()
        pending = as_pending(
            sample_neighbors(*csc, ids, fanout, replace, key, state.pool, mask, nodes.streams)
        )
    elif nodes.times is None and nodes.streams is None and not replace:
        pending = state.kernels.sample_by_priority(*csc, nodes.rows, fanout, priorities, mask)
    else:
        require_host(state.kernels, "Sampling by time, or by weight with replacement,")
        ids = nodes.ids.numpy()
        pending = as_pending(
            sample_by_priority(
                *csc, ids, fanout, priorities, state.pool, mask, cutoffs, replace, nodes.streams
            )
        )
    return Neighbors(nodes, relation, store, pending)


def draw_shared(
    state: BatchState, nodes: NodeSet, relation: Relation, options: DrawOptions, lifetime: int
) -> Neighbors:
    weights = _weights(state, relation, options)
    if options.fanout == 0 or (options.fanout < 0 and len(weights) == 0):
        return draw_independently(state, nodes, relation, options)  # there is nothing to choose
    if options.fanout > MAX_GPU_FANOUT:
        require_host(state.kernels, f"A fan-out above {MAX_GPU_FANOUT}")

    position = state.position
    name = ("labor", options.purpose, relation[0])
    if position.epoch is None:
        priorities = PriorityKeys(BY_SOURCE, weights, position.key(*name))
    else:
        # Each node changes its variate at a phase of its own, so few do at each step.
        period, phase = divmod(position.epoch * position.num_steps + position.step, lifetime)
        priorities = PriorityKeys(
            BY_SOURCE,
            weights,
            key=derive_key(position.seed, *name, period),
            next_key=derive_key(position.seed, *name, period + 1),
            phase_key=derive_key(position.seed, *name, "phase"),
            moved=(phase << 32) // lifetime,
        )
    store = state.stores[relation]
    mask = state.edge_masks[relation]
    pending = state.kernels.sample_by_priority(
        store.indptr, store.indices, nodes.rows, options.fanout, priorities, mask
    )
    return Neighbors(nodes, relation, store, pending)


def count_edges(state: BatchState, nodes: NodeSet, relation: Relation) -> Tensor:
    require_host(state.kernels, "context.degrees")
    if len(cutoffs_of(state, nodes, relation).times):
        return draw_independently(state, nodes, relation, DrawOptions(1, latest=True)).edges.degrees
    store = state.stores[relation]
    mask = state.edge_masks[relation]
    spans = measure(store.indptr, len(store.indices), nodes.ids.numpy(), mask, state.pool)
    return torch.from_numpy(spans.degrees)


def take_ranges(
    state: BatchState, nodes: NodeSet, relation: Relation, start: Tensor, stop: Tensor
) -> Neighbors:
    degrees = count_edges(state, nodes, relation).numpy()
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
    counts = (stops - firsts).astype(np.int64)
    if len(cutoffs_of(state, nodes, relation).times):
        past = draw_independently(state, nodes, relation, DrawOptions(-1))
        return past.select(expand(np.cumsum(degrees) - degrees + firsts, counts))
    store = state.stores[relation]
    mask = state.edge_masks[relation]
    ids = nodes.ids.numpy()
    arrays = edges_in_ranges(store.indptr, store.indices, ids, firsts, counts, state.pool, mask)
    return Neighbors(nodes, relation, store, as_pending(arrays))


def cutoffs_of(state: BatchState, nodes: NodeSet, relation: Relation) -> Cutoffs:
    if nodes.times is None:
        return NO_CUTOFFS
    times, of_sources = times_of(state.graph, relation)
    if len(times) == 0:
        return NO_CUTOFFS
    return Cutoffs(nodes.times.numpy(), times, of_sources)


def times_of(graph: Graph, relation: Relation) -> tuple[np.ndarray, bool]:
    """The edges' times or else their sources', and whether they are the latter. Empty for none."""
    edge_times = graph.flow.edge_stores[relation].times
    if edge_times is not None:
        return edge_times, False
    source_times = graph.node_stores[relation[0]].time
    if source_times is not None:
        return source_times.numpy(), True
    return NO_CUTOFFS.times, True


def _weights(state: BatchState, relation: Relation, options: DrawOptions) -> np.ndarray:
    weights = state.stores[relation].weights if options.weighted else None
    return _UNWEIGHTED if weights is None else weights
