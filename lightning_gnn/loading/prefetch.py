"""Running steps ahead of their consumer, in order."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")
THREAD_NAME = "lightning_gnn-loader"


class Prefetcher(Generic[T]):
    """Keeps `depth` jobs in flight beyond the result last taken. With 0, runs them when asked.

    Only the consumer submits jobs, so what has been submitted is a function of what has been
    taken. The threads do not refer to the prefetcher: dropping it ends them.
    """

    def __init__(self, jobs: Iterable[Callable[[], T]], depth: int, threads: int) -> None:
        self._jobs = iter(jobs)
        self._depth = depth
        self._pending: deque[Future[T]] = deque()
        self._executor = ThreadPoolExecutor(max(threads, 1), THREAD_NAME)
        self._stop = weakref.finalize(self, _stop, self._executor, self._pending)

    def take(self) -> T:
        """The next result. A job's exception is raised here, with its traceback."""
        if not self._depth:
            return next(self._jobs)()
        self._fill()
        result = self._pending.popleft().result()
        self._fill()
        return result

    def close(self) -> None:
        """Cancel the jobs that have not started and wait for the rest. Safe to repeat."""
        self._stop()

    def _fill(self) -> None:
        for job in islice(self._jobs, self._depth - len(self._pending)):
            self._pending.append(self._executor.submit(job))


def _stop(executor: ThreadPoolExecutor, pending: deque[Future[T]]) -> None:
    # The garbage collector can call this on a loader thread, which cannot wait for itself.
    wait = not threading.current_thread().name.startswith(THREAD_NAME)
    executor.shutdown(wait=wait, cancel_futures=True)
    pending.clear()
