"""Naming the stages of a step, for torch's profiler and for `lightning-gnn bench`."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from torch.autograd import profiler


class Span(NamedTuple):
    stage: str
    thread: str
    start: float
    stop: float


_recordings: list[list[Span]] = []
_UNWATCHED = nullcontext()


def stage(name: str) -> AbstractContextManager[None]:
    # The public test for a profiler answers only for the thread that started it.
    watched = _recordings or getattr(profiler, "_is_profiler_enabled", True)
    return _watched(name) if watched else _UNWATCHED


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
