"""Running commands and ranks in processes of their own, with a timeout and no survivors."""

import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.forks import Fork

REPO = Path(__file__).parents[1]
THOROUGH = bool(os.environ.get("THOROUGH"))
thorough = pytest.mark.skipif(not THOROUGH, reason="a slow variant, for THOROUGH=1")


def environment(**more):
    # Lightning leaves its launcher's variables behind in the process that ran it.
    stale = (
        "LOCAL_RANK",
        "NODE_RANK",
        "WORLD_SIZE",
        "MASTER_PORT",
        "MASTER_ADDR",
        "PL_GLOBAL_SEED",
        "TRITON_INTERPRET",
        "PYTHONDONTWRITEBYTECODE",  # with which each process compiles the package again
    )
    env = {key: value for key, value in os.environ.items() if key not in stale}
    path = os.pathsep.join([str(REPO), str(REPO / "tests/startup")])
    return {**env, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **more}


def survivors(session):
    import psutil  # not at the top: the GPU tests run without it

    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def start(command, log, env, fork, cwd="."):
    """In a session of its own."""
    command = [str(part) for part in command]
    if fork:
        return Fork(command, log, env, cwd)
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "env": env, "start_new_session": True}
        return subprocess.Popen(command, cwd=cwd, **options)


def run(*command, timeout=280, check=True, env=None, fork=False):
    """Returns the exit code and the output, once every process that it started has ended.

    With `fork`, the command is a Python script or module and runs in a fork of a process that has
    imported everything, which saves seconds. Any Python that it starts in turn is a new one.
    """
    log = Path(f"output-{time.monotonic_ns()}.log")
    process = start(command, log, env or environment(), fork)
    try:
        process.wait(timeout)
        deadline = time.monotonic() + 30
        while alive := survivors(process.pid):
            assert time.monotonic() < deadline, f"left behind: {alive}\n{log.read_text()}"
            time.sleep(0.1)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"timed out:\n{log.read_text()}") from None
    finally:
        for leftover in survivors(process.pid):
            leftover.send_signal(signal.SIGKILL)
    assert process.returncode == 0 or not check, log.read_text()
    return process.returncode, log.read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(function, size, folder, timeout=500, **variables):
    """Call `function(size, folder)` on each of `size` ranks. Returns their results, by rank.

    Rank 0 is a fork, as in `run`, and forks the others.
    """
    import torch

    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__, str(folder)]
    env = environment(**shared, **variables, LOCAL_RANK="0", NODE_RANK="0")
    process = start(command, log := folder / "ranks.log", env, fork=True, cwd=folder)
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        assert process.returncode == 0, f"{process.returncode}\n{log.read_text()[-30_000:]}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(size)]


if __name__ == "__main__":
    import logging

    import torch
    from lightning.pytorch.utilities import rank_zero_only

    module, name, folder = sys.argv[1:]
    function, size = getattr(importlib.import_module(module), name), int(os.environ["WORLD_SIZE"])
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    others = []
    for rank in range(1, size):
        if not (pid := os.fork()):
            os.environ["LOCAL_RANK"], rank_zero_only.rank, others = str(rank), rank, []
            break
        others.append(pid)
    result = function(size, Path(folder))
    torch.save(result, Path(folder, f"rank-{os.environ['LOCAL_RANK']}.pt"))
    torch.distributed.barrier()
    sys.exit(any(os.waitpid(pid, 0)[1] for pid in others))
