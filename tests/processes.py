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
    )
    env = {key: value for key, value in os.environ.items() if key not in stale}
    return {**env, "PYTHONPATH": str(REPO), "OMP_NUM_THREADS": "1", **more}


def survivors(session):
    import psutil  # not at the top: the GPU tests run without it

    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def run(*command, timeout=280, check=True, env=None):
    """Returns the exit code and the output, once every process that it started has ended."""
    log = Path(f"output-{time.monotonic_ns()}.log")
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env or environment(),
            start_new_session=True,
        )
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


def run_ranks(function, size, folder, timeout=500, fork=False, **variables):
    """Call `function(size, folder)` on each of `size` ranks. Returns their results, by rank.

    With `fork`, one process imports everything and forks the others, which saves seconds for each.
    """
    import torch

    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__, str(folder)]
    logs = [folder / f"rank-{rank}.log" for rank in range(1 if fork else size)]
    ranks = []
    for rank, log in enumerate(logs):
        with log.open("w") as output:
            env = environment(**shared, **variables, LOCAL_RANK=str(rank), NODE_RANK="0")
            options = {"stdout": output, "stderr": output, "env": env, "start_new_session": True}
            ranks.append(subprocess.Popen(command + ["fork"] * fork, cwd=folder, **options))
    deadline = time.monotonic() + timeout
    try:
        while time.monotonic() < deadline:
            codes = [process.poll() for process in ranks]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
        assert set(codes) == {0}, f"{codes}\n" + "\n".join(log.read_text()[-4000:] for log in logs)
    finally:
        for process in ranks:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(size)]


if __name__ == "__main__":
    import gc
    import logging

    import torch
    from lightning.pytorch.utilities import rank_zero_only

    module, name, folder, *fork = sys.argv[1:]
    function, size = getattr(importlib.import_module(module), name), int(os.environ["WORLD_SIZE"])
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    gc.freeze()
    for rank in range(1, size) if fork else ():
        if not os.fork():
            os.environ["LOCAL_RANK"], rank_zero_only.rank = str(rank), rank
            break
    result = function(size, Path(folder))
    torch.save(result, Path(folder, f"rank-{os.environ['LOCAL_RANK']}.pt"))
    torch.distributed.barrier()
