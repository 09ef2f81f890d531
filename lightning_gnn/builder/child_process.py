"""Running a build in a child process, so that all of its memory is freed when it ends.

It is a fork, so it needs no `__main__` guard, imports nothing again, and takes the user's classes
as they are.
"""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch
from numba.core.compiler_lock import global_compiler_lock

from lightning_gnn.errors import InputError

T = TypeVar("T")


class _ChildTraceback(Exception):
    """The cause of an error that was raised in the child."""


def in_child(work: Callable[[], T]) -> T:
    """Call `work` in a forked process and return its result.

    Its log records, warnings and exception are passed on to this process. The child stays alive
    until its result has been unpickled here.
    """
    parent_end, child_end = Pipe()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError):
            stream.flush()
    with warnings.catch_warnings(), global_compiler_lock:  # another thread may be loading a kernel
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        # Collected here, the parent's garbage would wait for threads that a fork lacks.
        gc.freeze()
        parent_end.close()
        _run_child(work, child_end)
    child_end.close()
    try:
        while True:
            kind, *values = parent_end.recv()
            if kind == "log":
                record = values[0]
                logging.getLogger(record.name).handle(record)
            elif kind == "warning":
                text, category = values
                warnings.warn(text, category, stacklevel=3)
            else:
                break
    except (EOFError, ConnectionError):
        kind = "died"
    finally:
        # Not left to the pipe's closing: a fork on another thread may hold our end of it.
        os.kill(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
        code = os.waitstatus_to_exitcode(status)
        parent_end.close()
    if kind == "died":
        how = f"by {signal.Signals(-code).name}" if code < 0 else "early"
        raise InputError(
            f"The build's process ended {how}, and any earlier build is kept. If memory ran out, "
            "set a lower `memory_limit`."
        )
    if kind == "error":
        pickled, trace = values
        raise _unpickle_error(pickled, trace) from _ChildTraceback(f"\n{trace}")
    return values[0]


def _unpickle_error(pickled: bytes, trace: str) -> BaseException:
    try:
        return pickle.loads(pickled)
    except Exception:
        return RuntimeError(trace.strip().splitlines()[-1])


def _run_child(work: Callable[[], Any], pipe: Connection) -> NoReturn:
    lock = threading.Lock()

    def send(*message: Any) -> None:
        with lock:
            pipe.send(message)

    def exit_with_parent(parent: int) -> None:
        while os.getppid() == parent and not pipe.poll(0.5):
            pass
        os._exit(1)

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # The arguments and the traceback may not be picklable.
            record.msg = record.getMessage()
            record.args = None
            record.exc_info = None
            send("log", record)

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this one
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        watcher = threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True)
        watcher.start()
        log = logging.getLogger("lightning_gnn")
        log.handlers = [Relay()]
        log.propagate = False
        warnings.showwarning = lambda text, kind, *_, **__: send("warning", str(text), kind)
        try:
            result = work()
            send("result", result)
        except BaseException as error:
            pickled = b""
            with suppress(Exception):
                pickled = pickle.dumps(error)
            send("error", pickled, traceback.format_exc())
        watcher.join()
        del result  # held until now, so that its files stay open while the parent opens them
    finally:
        os._exit(1)
