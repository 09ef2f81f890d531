"""Running a build in a process of its own, which takes all of its memory with it.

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
from typing import Any, NoReturn, TypeVar

import torch
from numba.core.compiler_lock import global_compiler_lock

from lightning_gnn.errors import InputError

T = TypeVar("T")


class _ChildTraceback(Exception):
    """The cause of an error that was raised in the child."""


def in_child(work: Callable[[], T]) -> T:
    """Its log records, warnings and exception arrive here. It lives until its result has."""
    ours, theirs = Pipe()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError):
            stream.flush()
    with warnings.catch_warnings(), global_compiler_lock:  # another thread may be loading a kernel
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pid = os.fork()
    if not pid:
        # Collected here, the parent's garbage would wait for threads that a fork lacks.
        gc.freeze()
        ours.close()
        _serve(work, theirs)
    theirs.close()
    try:
        while True:
            kind, *values = ours.recv()
            if kind == "log":
                logging.getLogger(values[0].name).handle(values[0])
            elif kind == "warning":
                warnings.warn(values[0], values[1], stacklevel=3)
            else:
                break
    except (EOFError, ConnectionError):
        kind = "died"
    finally:
        # Not left to the pipe's closing: a fork on another thread may hold our end of it.
        os.kill(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        ours.close()
    if kind == "died":
        how = f"by {signal.Signals(-code).name}" if code < 0 else "early"
        raise InputError(
            f"The build's process ended {how}, and any earlier build is kept. If memory ran out, "
            "set a lower `memory_limit`."
        )
    if kind == "error":
        raise _rebuilt(*values) from _ChildTraceback(f"\n{values[1]}")
    return values[0]


def _rebuilt(pickled: bytes, text: str) -> BaseException:
    try:
        return pickle.loads(pickled)
    except Exception:
        return RuntimeError(text.strip().splitlines()[-1])


def _serve(work: Callable[[], Any], pipe: Any) -> NoReturn:
    lock = threading.Lock()

    def send(*message: Any) -> None:
        with lock:
            pipe.send(message)

    def watch(parent: int) -> None:
        while os.getppid() == parent and not pipe.poll(0.5):
            pass
        os._exit(1)

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            record.msg, record.args, record.exc_info = record.getMessage(), None, None
            send("log", record)

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this one
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        (watcher := threading.Thread(target=watch, args=(os.getppid(),), daemon=True)).start()
        log = logging.getLogger("lightning_gnn")
        log.handlers, log.propagate = [Relay()], False
        warnings.showwarning = lambda text, kind, *_, **__: send("warning", str(text), kind)
        try:
            send("result", result := work())
        except BaseException as error:
            pickled = b""
            with suppress(Exception):
                pickled = pickle.dumps(error)
            send("error", pickled, traceback.format_exc())
        watcher.join()
        del result
    finally:
        os._exit(1)
