"""Training on a feature file of four times the memory that the process and its page cache may use.

Each run goes into a new memory control group below this process's own, which needs Linux and the
right to make one. With --no-limit, the runs only start cold.
"""

import argparse
import json
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from workload import CLASSES, NODES, add_options, prepare

FANOUTS, BATCH_SIZE, SECONDS = [10, 10], 256, 40
READERS = ("disk", "disk with a cache", "map", "map without read-ahead")


def write_features(path: Path, rows: int, limit: int) -> None:
    if path.exists():
        return
    width, rng = -(-limit // rows), np.random.default_rng(0)  # float32, so four times the limit
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    with path.with_suffix(".draft").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, 50_000):
            file.write(rng.random((min(50_000, rows - start), width), np.float32).data)
    path.with_suffix(".draft").rename(path)


def forget(paths: list[Path]) -> None:
    """Drop files from the page cache, so that a run starts cold and is charged for their pages."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def limited(limit: int) -> Iterator[tuple[Path, Path]]:
    """The files of a new group that take a process and that give its peak."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    old = "memory" in groups
    parent = Path(
        f"/sys/fs/cgroup/memory{groups['memory']}" if old else f"/sys/fs/cgroup{groups['']}"
    )
    (group := parent / f"lightning_gnn-{os.getpid()}").mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(limit))
        yield (
            group / "cgroup.procs",
            group / ("memory.max_usage_in_bytes" if old else "memory.peak"),
        )
    finally:
        group.rmdir()


def train(build: str, file: str, reader: str, limit: int) -> float:
    """Seeds per second, after three steps."""
    import torch

    import lightning_gnn as lg
    from lightning_gnn.kernels.buffers import BufferPool

    class Mapped(lg.FeatureStore):
        """The loader's gather from a map. As a bare tensor, all of it would be checked for NaN."""

        def __init__(self, rows: torch.Tensor) -> None:
            super().__init__(rows.shape, rows.dtype)
            self.rows, self.pool = rows, BufferPool()

        def read(self, ids: torch.Tensor) -> torch.Tensor:
            return lg.Column(self.rows, ids).read(self.pool.tensor)

    if reader.startswith("disk"):
        x = lg.DiskStore(file)
        x = lg.CachedStore(x, limit // 8) if "cache" in reader else x
    else:
        array = np.load(file, mmap_mode="c")
        if "without" in reader:
            array.base.madvise(mmap.MADV_RANDOM)
        x = Mapped(torch.from_numpy(array))
    graph = lg.Graph.open(build).with_features({"x": x})
    data = lg.GraphDataModule(graph, sampler=lg.NeighborSampler(FANOUTS), batch_size=BATCH_SIZE)
    model = lg.nn.GNN(graph.schema, hidden_size=128, out_size=CLASSES)
    optimizer, ends = torch.optim.Adam(model.parameters()), []
    for batch in data.train_dataloader():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()
        ends.append(time.perf_counter())
        # The loader makes several batches at once, so an even count of steps is timed.
        if len(ends) >= 7 and len(ends) % 2 and ends[-1] - ends[2] > SECONDS:
            break
    return BATCH_SIZE * (len(ends) - 3) / (ends[-1] - ends[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--limit", type=int, default=2 * 10**9, help="bytes")
    parser.add_argument("--no-limit", action="store_true")
    parser.add_argument("--readers", nargs="*", choices=READERS, default=READERS)
    args = parser.parse_args()
    build, file = prepare(args).path, args.work / f"features-{args.scale:g}-{args.limit}.npy"
    write_features(file, round(NODES * args.scale), args.limit)
    print("| Reader | Seeds per second | Peak GB |\n|---|---|---|")
    for reader in args.readers:
        forget([file, *build.rglob("*.npy")])
        command = [
            sys.executable,
            __file__,
            "--train",
            json.dumps([str(build), str(file), reader, args.limit]),
        ]
        if args.no_limit:
            speed, peak = subprocess.check_output(command), float("nan")
        else:
            with limited(args.limit) as (members, usage):
                speed = subprocess.check_output(
                    command, preexec_fn=lambda m=members: m.write_text("0")
                )
                peak = int(usage.read_text()) / 1e9
        print(f"| {reader} | {float(speed):,.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        print(train(*json.loads(sys.argv[2])))
    else:
        main()
