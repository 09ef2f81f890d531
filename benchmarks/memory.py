"""The loader's private memory in each of several whole epochs, with every input row fetched.

Private memory is anonymous plus shared-memory pages, of this process and its children. Mapped
dataset files do not count.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# Code for `watched`, from its imports and its work.
TIMED = "import sys, time; {}; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def private_bytes(pid: str = "self") -> int:
    process = Path("/proc", pid)
    lines = (process / "status").read_text().splitlines()
    own = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
    children = [c for f in process.glob("task/*/children") for c in f.read_text().split()]
    return 1024 * own + sum(map(private_bytes, children))


def watched(python: Path | str, code: str, *arguments: Path) -> tuple[float, int]:
    """The number that `code` prints last, and the peak of its process with its children."""
    env, peak = {**os.environ, "DGLBACKEND": "pytorch", "PYTHONWARNINGS": "ignore"}, 0
    with subprocess.Popen([python, "-c", code, *arguments], stdout=subprocess.PIPE, env=env) as run:
        while run.poll() is None:
            with suppress(OSError):  # a process has just ended
                peak = max(peak, private_bytes(str(run.pid)))
            time.sleep(0.02)
        if run.returncode:
            sys.exit("The run failed: see its error above.")
        return float(run.stdout.read().split()[-1]), peak


def peaks(build: Path, epochs: int) -> list[int]:
    from run_ours import datamodule  # not at the top: other benchmarks only watch processes

    loader = datamodule(build).train_dataloader()
    return [max(private_bytes() for batch in loader if len(batch.x)) for _ in range(epochs)]


if __name__ == "__main__":
    print(json.dumps(peaks(Path(sys.argv[1]), int(sys.argv[2]))))
