"""The loader's private memory in each of several whole epochs, with every input row fetched.

Private memory is anonymous plus shared-memory pages, of this process and its children. Mapped
dataset files do not count.
"""

import json
import sys
from pathlib import Path


def private_bytes(pid: str = "self") -> int:
    process = Path("/proc", pid)
    lines = (process / "status").read_text().splitlines()
    own = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
    children = [c for f in process.glob("task/*/children") for c in f.read_text().split()]
    return 1024 * own + sum(map(private_bytes, children))


def peaks(build: Path, epochs: int) -> list[int]:
    from run_ours import datamodule  # not at the top: other benchmarks only watch processes

    loader = datamodule(build).train_dataloader()
    return [max(private_bytes() for batch in loader if len(batch.x)) for _ in range(epochs)]


if __name__ == "__main__":
    print(json.dumps(peaks(Path(sys.argv[1]), int(sys.argv[2]))))
