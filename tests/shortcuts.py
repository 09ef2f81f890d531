"""Repeated work and idle waits that the tests do without. Nothing in `lightning_gnn` is patched.

pytest's processes and the forks of `tests.forks` have these. A new Python that a test starts does
not, so the launchers and the command line are also tested as users run them.
"""

import fcntl
import functools
import os
import zlib
from pathlib import Path

LOCKS = Path(__file__).parents[1] / "build" / "kernels.lock"


@functools.cache
def install():
    _scan_entry_points_once()
    _compile_each_kernel_once()
    os.fsync = os.fstat  # a build waits for the disk after each file, and no test cuts the power
    if os.environ.get("TRITON_INTERPRET"):
        _prepare_the_interpreter_once()


def _scan_entry_points_once():
    """Each Trainer reads every installed package's metadata, in search of callbacks."""
    from lightning.fabric.utilities import registry

    registry.entry_points = functools.cache(registry.entry_points)


def _compile_each_kernel_once():
    """A process waits for another that is compiling the same kernel, and then finds it on disk."""
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.dispatcher import Dispatcher

    LOCKS.parent.mkdir(exist_ok=True)
    locks, compile_or_load = os.open(LOCKS, os.O_RDWR | os.O_CREAT), Dispatcher.compile

    def compile_in_turn(self, signature):
        if not self.stats.cache_path:
            return compile_or_load(self, signature)
        # One byte for each kernel. Callers lock before what they call, so there is no cycle.
        byte = zlib.crc32(f"{self.py_func.__module__}.{self.py_func.__qualname__}".encode())
        with global_compiler_lock:
            fcntl.lockf(locks, fcntl.LOCK_EX, 1, byte)
            try:
                return compile_or_load(self, signature)
            finally:
                fcntl.lockf(locks, fcntl.LOCK_UN, 1, byte)

    Dispatcher.compile = compile_in_turn


def _prepare_the_interpreter_once():
    """It swaps all of `triton.language` for its own at each launch and each call within a kernel.

    Here the swap stays, since a process that interprets kernels never compiles one.
    """
    from triton.runtime import interpreter

    if not hasattr(interpreter, "_LangPatchScope"):
        return
    swap, prepared = interpreter._patch_lang, set()

    def swap_once(function):
        if function.__module__ not in prepared:
            swap(function)
            prepared.add(function.__module__)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = swap_once
