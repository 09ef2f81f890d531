"""One contestant's side of the benchmark: answers each JSON request on a line with a measurement.

It runs in the contestant's own environment, so it imports nothing of the others.
"""

import gc
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np


def time_batches(
    batches: Iterable[Any], step: Callable[[Any], tuple[int, int]], warmup: int, count: int
) -> dict[str, float]:
    """`step` consumes a batch and returns its input nodes and its edges."""
    iterator = itertools.chain.from_iterable(itertools.repeat(batches))
    for batch in itertools.islice(iterator, warmup):
        step(batch)
    start = time.perf_counter()
    sizes = [step(batch) for batch in itertools.islice(iterator, count)]
    return summary(time.perf_counter() - start, sizes)


def summary(seconds: float, sizes: list[tuple[int, int]]) -> dict[str, float]:
    nodes, edges = np.mean(sizes, axis=0)
    return {"ms": 1e3 * seconds / len(sizes), "nodes": nodes, "edges": edges}


def load_arrays(build: Path) -> dict[str, np.ndarray]:
    """The built graph, read into memory: peers get the same arrays with the same numbering."""
    files = {"indptr": "edges/0/indptr", "indices": "edges/0/indices", "x": "nodes/0/feature-0"}
    files |= {"y": "nodes/0/label", "train": "nodes/0/train"}
    paths = {name: build / f"{file}.npy" for name, file in files.items()}
    return {name: np.load(path) for name, path in paths.items() if path.exists()}


def load_typed(build: Path) -> tuple[dict[str, np.ndarray], dict[Any, np.ndarray]]:
    """Each type's features, and each relation's edges as [2, edges]. The first has the seeds."""
    schema = json.loads((build / "manifest.json").read_text())["schema"]
    x = {
        n["name"]: np.load(build / f"nodes/{i}/feature-0.npy")
        for i, n in enumerate(schema["nodes"])
    }
    edges = {}
    for i, relation in enumerate(schema["edges"]):
        indptr, src = (np.load(build / f"edges/{i}/{name}.npy") for name in ("indptr", "indices"))
        dst = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
        edges[tuple(relation["name"])] = np.stack([src, dst])
    return x, edges


def serve(contestant: Callable[[Path, int], Callable[..., dict[str, float]]]) -> None:
    # Libraries print to standard output, so replies get a copy of it to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    measure = contestant(Path(sys.argv[1]), int(sys.argv[2]))
    print("{}", file=replies)
    for line in sys.stdin:
        result = measure(**json.loads(line))
        # Workers of an abandoned loader would go on prefetching into the next contestant's turn.
        gc.collect()
        for child in multiprocessing.active_children():
            child.terminate()
            child.join()
        print(json.dumps(result), file=replies)
