"""Naming the stages of a step, for torch's profiler and for `lightning-gnn bench`."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from torch.autograd import profiler

from lightning_gnn.private_apis import profiler_is_running


class Span(NamedTuple):
    stage: str
    thread: str
    start: float
    stop: float


_recordings: list[list[Span]] = []
_UNWATCHED = nullcontext()


def stage(name: str) -> AbstractContextManager[None]:
    """A context that marks a stage. It costs next to nothing unless something is watching."""
    return _watched(name) if _recordings or profiler_is_running() else _UNWATCHED


@contextmanager
def recording() -> Iterator[list[Span]]:
    """The stages that end meanwhile, on any thread."""
    spans: list[Span] = []
    _recordings.append(spans)
    try:
        yield spans
    finally:
        _recordings.pop()


@contextmanager
def _watched(name: str) -> Iterator[None]:
    start = time.perf_counter()
    with profiler.record_function(f"lightning_gnn.{name}"):
        yield
    for spans in _recordings:
        spans.append(Span(name, threading.current_thread().name, start, time.perf_counter()))
