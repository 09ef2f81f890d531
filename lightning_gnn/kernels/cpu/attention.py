"""GAT's softmax and weighted sum over CSC, in one pass. No array has a feature row for each edge.

Rows are [nodes, groups, width]. There is one group for each head, or one that all heads share.
"""

from typing import NamedTuple

import numpy as np

from lightning_gnn.kernels.cpu.jit import LINE, inlined, kernel, prefetch_far, reassociated
from lightning_gnn.kernels.cpu.threads import split

SLOPE = 0.2  # of the leaky ReLU
_EDGES_AHEAD = 8
_VALUES_PER_THREAD = 1 << 22  # less than this does not repay starting a thread


class Edges(NamedTuple):
    indptr: np.ndarray
    indices: np.ndarray
    skips_loops: bool  # whether an edge from source d to destination d is left out


class Inputs(NamedTuple):
    """An edge's score is the leaky ReLU of its source's term plus its destination's."""

    rows: np.ndarray  # of the sources
    own_rows: np.ndarray  # of the destinations, each of which attends to itself too
    as_source: np.ndarray  # [sources, heads]
    as_own: np.ndarray  # [destinations, heads]: as the source of its own attention
    as_target: np.ndarray  # [destinations, heads]


class Weights(NamedTuple):
    """The result of the softmax, which the backward pass needs."""

    edges: np.ndarray  # [edges, heads]
    own: np.ndarray  # [destinations, heads]


def forward(edges: Edges, inputs: Inputs, weights: Weights, out: np.ndarray, threads: int) -> None:
    """Fill `weights`, and `out` of [destinations, heads, width]."""
    if len(edges.indices) and not 0 <= edges.indices.min() <= edges.indices.max() < len(
        inputs.rows
    ):
        raise IndexError("An edge's source is outside the rows that were given.")
    split(
        lambda start, stop: _attend(*edges, *inputs, *weights, out, start, stop),
        len(out),
        _threads(edges, out, threads),
    )


def backward(
    edges: Edges,
    inputs: Inputs,
    weights: Weights,
    grad: np.ndarray,
    gradients: Inputs,
    for_scores: np.ndarray,
    threads: int,
) -> None:
    """Fill `gradients`, whose rows may be empty if unwanted. `for_scores` is scratch by edge.

    Each thread owns a range of nodes, so the order of additions depends on no thread count.
    """
    csc = (edges.indptr, edges.indices)
    by_destination = (gradients.own_rows, gradients.as_own, gradients.as_target, for_scores)
    by_source = (gradients.rows, gradients.as_source)
    threads = _threads(edges, grad, threads)
    split(
        lambda *part: _to_destinations(*csc, *inputs, *weights, grad, *by_destination, *part),
        len(grad),
        threads,
    )
    split(
        lambda *part: _to_sources(*csc, weights.edges, for_scores, grad, *by_source, *part),
        len(inputs.rows),
        threads,
    )


def _threads(edges: Edges, out: np.ndarray, most: int) -> int:
    return min(most, len(edges.indices) * out.shape[1] * out.shape[2] // _VALUES_PER_THREAD)


@inlined
def _leaky(score: float) -> float:
    return score if score > 0 else SLOPE * score


@inlined
def _slope(score: float) -> float:
    return 1.0 if score > 0 else SLOPE


@inlined
def _prefetch_source(
    rows: np.ndarray, as_source: np.ndarray, indices: np.ndarray, edge: int
) -> None:
    source = np.int64(indices[min(edge + _EDGES_AHEAD, len(indices) - 1)])
    size = rows.shape[1] * rows.shape[2]
    for column in range(0, min(size, 256), LINE // rows.itemsize):
        prefetch_far(rows, source * size + column)
    prefetch_far(as_source, source * as_source.shape[1])


@reassociated
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = first.dtype.type(0)
    for column in range(len(first)):
        total += first[column] * second[column]
    return total


@inlined
def _add_scaled(total: np.ndarray, weight: float, row: np.ndarray) -> None:
    for column in range(len(total)):
        total[column] += weight * row[column]


@kernel
def _attend(
    indptr: np.ndarray,
    indices: np.ndarray,
    skips_loops: bool,
    rows: np.ndarray,
    own_rows: np.ndarray,
    as_source: np.ndarray,
    as_own: np.ndarray,
    as_target: np.ndarray,
    weights: np.ndarray,
    own_weights: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    heads, groups = out.shape[1], rows.shape[1]
    for dst in range(start, stop):
        first, last = indptr[dst], indptr[dst + 1]
        for edge in range(first, last):
            _prefetch_source(rows, as_source, indices, edge)
        for head in range(heads):
            # Rounded as the edges' scores are, or large ones that tie would not.
            own_score = out.dtype.type(_leaky(as_own[dst, head] + as_target[dst, head]))
            highest = own_score  # all are shifted by it, so that nothing overflows
            for edge in range(first, last):
                score = _leaky(as_source[indices[edge], head] + as_target[dst, head])
                if skips_loops and indices[edge] == dst:
                    score = -np.inf
                weights[edge, head] = score
                highest = max(highest, weights[edge, head])
            own_weights[dst, head] = np.exp(out.dtype.type(own_score - highest))
            mass = np.float64(own_weights[dst, head])  # float32 would drop a hub's small weights
            for edge in range(first, last):
                weights[edge, head] = np.exp(out.dtype.type(weights[edge, head] - highest))
                mass += weights[edge, head]

            group, total = min(head, groups - 1), out[dst, head]
            share = out.dtype.type(1 / mass)
            own_weights[dst, head] *= share
            total[:] = 0
            _add_scaled(total, own_weights[dst, head], own_rows[dst, group])
            for edge in range(first, last):
                weights[edge, head] *= share
                _add_scaled(total, weights[edge, head], rows[indices[edge], group])


@kernel
def _to_destinations(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    own_rows: np.ndarray,
    as_source: np.ndarray,
    as_own: np.ndarray,
    as_target: np.ndarray,
    weights: np.ndarray,
    own_weights: np.ndarray,
    grad: np.ndarray,
    for_own_rows: np.ndarray,
    for_own: np.ndarray,
    for_target: np.ndarray,
    for_scores: np.ndarray,
    start: int,
    stop: int,
) -> None:
    heads, groups = grad.shape[1], rows.shape[1]
    for dst in range(start, stop):
        first, last = indptr[dst], indptr[dst + 1]
        for edge in range(first, last):
            _prefetch_source(rows, as_source, indices, edge)
        if len(for_own_rows):
            for_own_rows[dst] = 0
        for head in range(heads):
            group, given = min(head, groups - 1), grad[dst, head]
            # A softmax's gradient is each weight times its own gradient less the mean of all.
            for_own_weight = _dot(given, own_rows[dst, group])
            mean = own_weights[dst, head] * for_own_weight
            for edge in range(first, last):
                for_scores[edge, head] = _dot(given, rows[indices[edge], group])
                mean += weights[edge, head] * for_scores[edge, head]
            slope = _slope(as_own[dst, head] + as_target[dst, head])
            for_own[dst, head] = slope * own_weights[dst, head] * (for_own_weight - mean)
            total = for_own[dst, head]
            for edge in range(first, last):
                slope = _slope(as_source[indices[edge], head] + as_target[dst, head])
                for_scores[edge, head] = (
                    slope * weights[edge, head] * (for_scores[edge, head] - mean)
                )
                total += for_scores[edge, head]
            for_target[dst, head] = total
            if len(for_own_rows):
                _add_scaled(for_own_rows[dst, group], own_weights[dst, head], given)


@kernel
def _to_sources(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    for_scores: np.ndarray,
    grad: np.ndarray,
    for_rows: np.ndarray,
    for_source: np.ndarray,
    start: int,
    stop: int,
) -> None:
    heads, groups = grad.shape[1], for_rows.shape[1]
    for_source[start:stop] = 0
    for_rows[start:stop] = 0
    for dst in range(len(indptr) - 1):
        for edge in range(indptr[dst], indptr[dst + 1]):
            src = indices[edge]
            if src < start or src >= stop:
                continue
            for head in range(heads):
                for_source[src, head] += for_scores[edge, head]
                if len(for_rows):
                    total = for_rows[src, min(head, groups - 1)]
                    _add_scaled(total, weights[edge, head], grad[dst, head])
