"""One thread that runs jobs strictly in the order of their submission."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class SerialExecutor:
    """Jobs hold collectives, so none is ever cancelled or skipped unless the executor fails.

    Unlike a `ThreadPoolExecutor`'s, the thread is a daemon: it may be stuck on a rank that died.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()  # the first is running
        self._error: BaseException | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="lightning_gnn-routing", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._closing:
                raise RuntimeError("A cooperative loader can only be used while its Trainer runs.")
            if self._error:
                future.set_exception(self._error)
            else:
                self._jobs.append((job, future))
                self._changed.notify()
        return future

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def fail(self, error: BaseException) -> None:
        """Wake all who wait for a job, the running one included, and run no more."""
        with self._changed:
            self._error = self._error or error
            while self._jobs:
                self._jobs.popleft()[1].set_exception(self._error)

    def close(self, timeout: float | None = None) -> bool:
        """Finish the jobs that were submitted. Returns whether the thread has ended."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing)
            if not self._jobs:
                return False
            job, future = self._jobs[0]
        try:
            result = job()
        except BaseException as error:
            self.fail(error)
            return True
        with self._changed:
            if not self._error:
                self._jobs.popleft()
                future.set_result(result)
        return True
