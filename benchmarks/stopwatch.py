"""Timing a stream of batches, in the same way for every contestant."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Sizes = tuple[int, int]  # a batch's input nodes and its edges
Result = dict[str, float]


@dataclass(frozen=True)
class Length:
    """After `warmup` batches, a measurement lasts for at least `batches` and `seconds`."""

    warmup: int
    batches: int
    seconds: float


class Stopwatch:
    """Notes when each batch is done, and says when there have been enough."""

    def __init__(self, length: Length) -> None:
        self._length = length
        self._ends: list[float] = []

    def lap(self) -> None:
        self._ends.append(time.perf_counter())

    @property
    def batches(self) -> int:
        return len(self._ends) - self._length.warmup

    @property
    def seconds(self) -> float:
        return self._ends[-1] - self._ends[self._length.warmup - 1]

    @property
    def done(self) -> bool:
        # Two workers deliver their batches in pairs, so an even count is timed.
        if self.batches < self._length.batches or self.batches % 2:
            return False
        return self.seconds >= self._length.seconds

    def result(self) -> Result:
        return {"ms": 1e3 * self.seconds / self.batches, "batches": self.batches}


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def mean_sizes(sizes: Iterable[Sizes]) -> Result:
    nodes, edges = np.mean(list(sizes), axis=0)
    return {"nodes": nodes, "edges": edges}


def time_batches(batches: Iterator[Any], step: Callable[[Any], object], length: Length) -> Result:
    watch = Stopwatch(length)
    while not watch.done:
        step(next(batches))
        watch.lap()
    return watch.result()


def time_and_count(
    batches: Iterator[Any],
    step: Callable[[Any], object],
    sizes: Callable[[Any], Sizes],
    length: Length,
) -> Result:
    """Also takes each batch's sizes, inside the timing, so they must cost next to nothing."""
    counted = []

    def counting_step(batch: Any) -> None:
        step(batch)
        counted.append(sizes(batch))

    result = time_batches(batches, counting_step, length)
    return result | mean_sizes(counted[length.warmup :])
