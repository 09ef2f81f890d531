"""A server that has imported everything, and runs Python commands in forks of itself.

A fork has the command's arguments, folder and environment, and exits as Python does. Each pytest
process starts one server, on first use, and the server ends when its input is closed.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

START_SECONDS = 300


@functools.cache
def _server():
    from tests.processes import REPO, environment

    # Triton reads its variable on import. CUDA does not survive a fork.
    triton = {key: os.environ[key] for key in ["TRITON_INTERPRET"] if key in os.environ}
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=REPO,
        env=environment(CUDA_VISIBLE_DEVICES="", **triton),
        text=True,
    )
    atexit.register(server.wait)
    atexit.register(server.kill)
    return server


class Fork:
    """As much of `Popen` as the tests use. The next one starts when this one has ended."""

    def __init__(self, command, log, env, cwd):
        self.args, self.returncode, self._code = command, None, log.resolve().with_suffix(".code")
        request = {
            "arguments": command[command[0] == sys.executable :],
            "env": {**env, "CUDA_VISIBLE_DEVICES": ""},
            "cwd": str(Path(cwd).resolve()),
            "log": str(log.resolve()),
            "code": str(self._code),
        }
        server = _server()
        try:
            print(json.dumps(request), file=server.stdin, flush=True)
            assert select.select([server.stdout], [], [], START_SECONDS)[0], "no fork was started"
            self.pid = int(server.stdout.readline())
        except BaseException:
            server.kill()
            _server.cache_clear()
            raise

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while not (self._code.exists() and (text := self._code.read_text())):
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        self.returncode = int(text)


def _load():
    import lightning_gnn.cli.main  # noqa: F401
    import tests.distributed.cooperative  # noqa: F401
    from tests import shortcuts
    from tests.helpers import datamodule, heterogeneous, load_builder, predictor

    shortcuts.install()
    with tempfile.TemporaryDirectory() as folder:
        load_builder(Path(folder))
    data = datamodule(heterogeneous(), prefetch=0)
    predictor(data)(next(iter(data.train_dataloader())))
    data.teardown()
    gc.freeze()
    atexit.unregister(gc.unfreeze)  # a fork would copy every page to collect them


def _serve():
    """Returns only in a fork, with its arguments."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _load()
    sys.stdout.flush()
    while line := sys.stdin.readline():
        request = json.loads(line)
        if pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            Path(request["code"]).write_text(str(code))
            continue
        os.setsid()
        with open(os.devnull) as nothing, open(request["log"], "w") as log:
            for number, file in enumerate((nothing, log, log)):
                os.dup2(file.fileno(), number)
        with replies:
            print(os.getpid(), file=replies)
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        return request["arguments"]
    os._exit(0)


if __name__ == "__main__":
    arguments = _serve()
    sys.argv[:] = arguments[arguments[0] == "-m" :]
    if arguments[0] == "-m":
        sys.modules.pop("tests.processes")  # which runpy would warn about, when it is the command
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
