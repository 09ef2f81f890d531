"""A linear map of many rows, a tile at a time, so that bias and ReLU find it in the cache.

The products are NumPy's. This pays only where `is_faster_than_torch` says so.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name

from lightning_gnn.kernels.cpu.jit import kernel
from lightning_gnn.kernels.cpu.threads import split

_TILE = 1024
_LEAST_WORK = 1 << 29  # multiply-adds. Below that, torch's waiting threads win.


def is_faster_than_torch(rows: int, weights: int) -> bool:
    """Decided by the sizes and the processor's make, and not by timing, so that runs repeat."""
    return rows * weights >= _LEAST_WORK and _torch_is_held_back()


@functools.cache
def _torch_is_held_back() -> bool:
    """Intel's BLAS takes slower paths on AMD's processors. On Intel's it beats NumPy's."""
    return torch.backends.mkl.is_available() and get_host_cpu_name().startswith("znver")


def forward(
    x: Sequence[np.ndarray],
    weight: np.ndarray,
    bias: np.ndarray,
    relu: bool,
    out: np.ndarray,
    threads: int,
) -> None:
    """`x` has the input's columns, in one part or several."""

    def work(start: int, stop: int) -> None:
        for rows, tile in _joined_tiles(x, start, stop):
            _finish(np.matmul(tile, weight.T, out=out[rows]), bias, relu)

    with _blas().limit(limits=1):
        split(work, len(out), min(threads, len(out) // _TILE))


def backward(
    grad: np.ndarray,
    x: Sequence[np.ndarray],
    weight: np.ndarray,
    output: np.ndarray | None,
    for_x: np.ndarray | None,
    threads: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `for_x`, and return the weight's and the bias's gradients. A ReLU needs its `output`."""

    def work(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        for_weight, for_bias = np.zeros_like(weight), np.zeros(len(weight), weight.dtype)
        part = np.empty_like(weight)
        passed = np.empty((_TILE, len(weight)), weight.dtype)
        for rows, inputs in _joined_tiles(x, start, stop):
            tile = passed[: rows.stop - rows.start]
            _let_pass(grad[rows], grad[:0] if output is None else output[rows], tile, for_bias)
            for_weight += np.matmul(tile.T, inputs, out=part)
            if for_x is not None:
                np.matmul(tile, weight, out=for_x[rows])
        return for_weight, for_bias

    with _blas().limit(limits=1):
        weights, biases = zip(*split(work, len(grad), min(threads, len(grad) // _TILE)))
    return np.sum(weights, 0), np.sum(biases, 0)


def forward_by_head(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """`x` is [rows, heads, in], `weight` [heads, width, in], and `out` [rows, heads * width]."""
    by_head = out.reshape(len(x), *weight.shape[:2])

    def work(start: int, stop: int) -> None:
        for rows in _tiles(start, stop):
            for head, matrix in enumerate(weight):
                np.matmul(x[rows, head], matrix.T, out=by_head[rows, head])
            _finish(out[rows], bias, False)

    with _blas().limit(limits=1):
        split(work, len(x), min(threads, len(x) // _TILE))


def backward_by_head(
    grad: np.ndarray, x: np.ndarray, weight: np.ndarray, for_x: np.ndarray, threads: int
) -> np.ndarray:
    """Fill `for_x`, and return the weight's gradient. `grad` is [rows, heads, width]."""

    def work(start: int, stop: int) -> np.ndarray:
        for_weight = np.zeros_like(weight)
        for rows in _tiles(start, stop):
            for head, matrix in enumerate(weight):
                for_weight[head] += grad[rows, head].T @ x[rows, head]
                np.matmul(grad[rows, head], matrix, out=for_x[rows, head])
        return for_weight

    with _blas().limit(limits=1):
        return np.sum(split(work, len(x), min(threads, len(x) // _TILE)), 0)


def _tiles(start: int, stop: int) -> list[slice]:
    return [slice(first, min(first + _TILE, stop)) for first in range(start, stop, _TILE)]


def _joined_tiles(
    parts: Sequence[np.ndarray], start: int, stop: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Several parts are joined in one small array, which stays in the cache."""
    joined = np.empty((_TILE, sum(part.shape[1] for part in parts)), parts[0].dtype)
    for rows in _tiles(start, stop):
        tiles = [part[rows] for part in parts]
        if len(tiles) == 1:
            yield rows, tiles[0]
        else:
            yield rows, np.concatenate(tiles, 1, out=joined[: len(tiles[0])])


@functools.cache
def _blas() -> Any:
    """A handle on BLAS's thread pool, whose threads would spin beside torch's and the loader's."""
    from threadpoolctl import ThreadpoolController  # not at the top: a GPU run needs none

    return ThreadpoolController().select(user_api="blas")


@kernel
def _finish(out: np.ndarray, bias: np.ndarray, relu: bool) -> None:
    floor = out.dtype.type(0 if relu else -np.inf)
    for row in range(len(out)):
        for column in range(len(bias)):
            value = out[row, column] + bias[column]
            out[row, column] = floor if value < floor else value  # NaN stays


@kernel
def _let_pass(grad: np.ndarray, output: np.ndarray, out: np.ndarray, total: np.ndarray) -> None:
    zero = out.dtype.type(0)
    for row in range(len(out)):
        if len(output):
            for column in range(len(total)):
                value = grad[row, column]
                out[row, column] = zero if output[row, column] <= 0 else value
        else:
            for column in range(len(total)):
                out[row, column] = grad[row, column]
        for column in range(len(total)):
            total[column] += out[row, column]
