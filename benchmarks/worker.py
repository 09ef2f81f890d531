"""One contestant's side of the benchmark: answers each JSON request on a line with a measurement.

It runs in the contestant's own environment, so it imports nothing of the others.
"""

import gc
import itertools
import json
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import arrays
import torch
from stages import Stage
from stopwatch import Length, Result, Sizes, endless, mean_sizes, time_and_count, time_batches

FEW_RELATIONS = 4  # with more, counting a batch's edges takes time, so it is done afterwards


class Peer:
    """Another library's loader, in a bare loop. A subclass gives it for one form of graph."""

    def __init__(self, build: Path) -> None:
        self.build = build

    def loader(self, stage: Stage, workers: int) -> Iterable[Any]:
        raise NotImplementedError

    def model(self, stage: Stage) -> torch.nn.Module:
        raise NotImplementedError

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        raise NotImplementedError

    def sizes(self, batch: Any) -> Sizes:
        raise NotImplementedError

    def measure(self, stage: Stage, length: Length, workers: int, threads: int) -> Result:
        torch.set_num_threads(threads)
        step = self._training_step(stage) if stage.action == "train" else lambda batch: None
        batches = endless(self.loader(stage, workers))
        if len(arrays.relations(self.build)) <= FEW_RELATIONS:
            result = time_and_count(batches, step, self.sizes, length)
        else:
            # A peer cannot repeat its draws, so the batches that follow stand in for them.
            result = time_batches(batches, step, length)
            result |= mean_sizes(map(self.sizes, itertools.islice(batches, length.batches)))
        return result | {"batch_size": stage.batch_size}

    def _training_step(self, stage: Stage) -> Callable[[Any], None]:
        model = self.model(stage)
        optimizer = torch.optim.Adam(model.parameters())

        def step(batch: Any) -> None:
            optimizer.zero_grad()
            self.loss(model, batch).backward()
            optimizer.step()

        return step


def serve(open_dataset: Callable[[Path], Any], packages: Iterable[str]) -> None:
    """`open_dataset` gives an object with a `measure`. The first reply has the versions."""
    # Libraries print to standard output, so replies get a copy of it to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    contestant = open_dataset(Path(sys.argv[1]))
    versions = {name: version(name) for name in ("torch", "numpy", *packages)}
    print(json.dumps({"python": platform.python_version(), **versions}), file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        stage, length = Stage(**request["stage"]), Length(**request["length"])
        result = contestant.measure(stage, length, **request["setting"])
        # Workers of an abandoned loader would go on prefetching into the next contestant's turn.
        gc.collect()
        for child in multiprocessing.active_children():
            child.terminate()
            child.join()
        print(json.dumps(result), file=replies)
