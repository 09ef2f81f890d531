"""Forked processes that sample and transform batches. Results come back through pipes, so no
shared memory is needed.
"""

import gc
import io
import multiprocessing
import pickle
import random
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.features.column import Column
from lightning_gnn.features.store import WORKER_NAME
from lightning_gnn.private_apis import finalize_before_children, numba_compiler_lock

# The parent's ends of all pipes. A child closes its copies, or the workers that were forked before
# it would never see their pipes close.
_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


class Workers:
    """Worker `step % count` runs `work(step)`. The `shared` objects, which a fork has at the same
    addresses, travel by reference.
    """

    def __init__(self, count: int, work: Callable[[int], Any], shared: Iterable[Any]) -> None:
        self._shared = {id(item): item for item in shared}
        self._workers: list[tuple[Any, Connection, threading.Lock]] = []
        self.close = finalize_before_children(self, _stop, self._workers)
        context = multiprocessing.get_context("fork")
        for number in range(count):
            ours, theirs = context.Pipe()
            _ends.add(ours)
            process = context.Process(
                target=_serve,
                args=(theirs, work, self._shared),
                name=f"{WORKER_NAME}-{number}",
                daemon=True,
            )
            with numba_compiler_lock(), theirs:  # another thread may be loading a kernel
                process.start()
            self._workers.append((process, ours, threading.Lock()))

    def run(self, step: int) -> Any:
        """Get a step's result, from any thread. A worker's exception is raised here."""
        process, pipe, lock = self._workers[step % len(self._workers)]
        with lock:
            try:
                pipe.send(step)
                while not pipe.poll(1) and process.is_alive():
                    pass
                if not pipe.poll():  # a child of the worker holds the pipe open
                    raise EOFError
                data = pipe.recv_bytes()
            except (EOFError, OSError):
                process.join(5)
                raise RuntimeError(
                    f"{process.name} (pid {process.pid}) died with exit code {process.exitcode}. "
                    "With -9 it was killed, perhaps for memory. Try num_workers=0."
                ) from None
        result, trace = _Unpickler(io.BytesIO(data), self._shared).load()
        if trace:
            raise result from RuntimeError(f"In {process.name}:\n{trace}")
        return result


def seed_globals(key: int) -> None:
    """Seed the global generators, so that workers do not repeat the numbers they inherited."""
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)


def _stop(workers: list[tuple[Any, Connection, threading.Lock]]) -> None:
    for process, _, _ in workers:
        process.kill()  # it owns nothing, and may be deep in a batch that nobody wants
    for process, pipe, lock in workers:
        with lock:
            process.join()
            pipe.close()


def _serve(pipe: Connection, work: Callable[[int], Any], shared: dict[int, Any]) -> None:
    gc.freeze()  # collected here, the parent's garbage would wait for threads that a fork lacks
    for end in list(_ends):
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A scheduler signals all of a job's processes, and the rank needs batches until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(1)
    while True:
        try:
            step = pipe.recv()
        except (EOFError, OSError):
            return
        try:
            data = _dumps((work(step), None), shared)
        except Exception as error:
            data = _dumps((_portable(error), traceback.format_exc()), shared)
        try:
            pipe.send_bytes(data)
        except OSError:
            return


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _dumps(value: Any, shared: dict[int, Any]) -> memoryview:
    file = io.BytesIO()
    _Pickler(file, shared).dump(value)
    return file.getbuffer()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: dict[int, Any]) -> None:
        super().__init__(file, 5)
        self._shared = shared

    def persistent_id(self, value: Any) -> int | None:
        return id(value) if id(value) in self._shared else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Column) and value.is_lazy:
            return value.by_reference()
        if type(value) is Tensor and value.layout == torch.strided and value.numel():
            # Only its own bytes, not the whole buffer that it is a view of.
            raw = value.detach().contiguous().view(-1).view(torch.uint8).numpy()
            return _tensor, (raw, value.dtype, value.shape)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: dict[int, Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, key: int) -> Any:
        return self._shared[key]


def _tensor(raw: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)
