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
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from stopwatch import Length, endless, time_batches
from workload import CLASSES, NODES, add_options, write_tables

FANOUTS, BATCH_SIZE, SECONDS = [10, 10], 256, 40
# All read the same file, which is the built dataset's.
READERS = {
    "store": "`DiskStore`",
    "cached": "`DiskStore` with a CPU cache",
    "placed": '`Placement(features="disk")`',
    "precomputed": '`Placement(features="disk")` with the precomputed hop',
    "map": "A plain memory map",
    "random-map": "A memory map without read-ahead",
}


def write_features(path: Path, rows: int, limit: int) -> None:
    width, rng = -(-limit // rows), np.random.default_rng(0)  # float32, so four times the limit
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, 50_000):
            file.write(rng.random((min(50_000, rows - start), width), np.float32).data)


def prepare_wide(args: argparse.Namespace) -> Path:
    """The root of the standard graph with wide features, which is built unless it is there."""
    import lightning_gnn as lg

    folder = args.work.absolute() / f"scale-{args.scale:g}"
    root = folder / f"wide-{args.limit}"
    if (root / "current-build.json").exists():
        return root
    narrow = write_tables(folder / "tables", args.scale)
    features, wide = narrow.with_name("wide.npy"), narrow.with_name("wide.yaml")
    spec = yaml.safe_load(narrow.read_text())
    spec["nodes"]["item"]["features"] = [features.name]
    wide.write_text(yaml.safe_dump(spec))
    write_features(features, round(NODES * args.scale), args.limit)
    lg.build_dataset(wide, root)
    features.unlink()
    return root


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


def own_store(file: Path, reader: str, limit: int) -> Any:
    """The features of a reader that opens their file by itself."""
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

    if reader == "store":
        return lg.DiskStore(file)
    if reader == "cached":
        return lg.CachedStore(lg.DiskStore(file), limit // 8)
    array = np.load(file, mmap_mode="c")
    if reader == "random-map":
        array.base.madvise(mmap.MADV_RANDOM)
    return Mapped(torch.from_numpy(array))


def datamodule(root: str, reader: str, limit: int) -> Any:
    import lightning_gnn as lg

    graph, placement = lg.Graph.open(root), None
    if reader in ("placed", "precomputed"):
        placement = lg.Placement(features="disk")
    else:
        x = own_store(graph.path / "nodes/0/feature-0.npy", reader, limit)
        graph = graph.with_features({"x": x})
    if reader == "precomputed":
        sampler = lg.NeighborSampler(FANOUTS, precompute=True)
    else:
        sampler = lg.NeighborSampler(FANOUTS)
    return lg.GraphDataModule(graph, sampler=sampler, batch_size=BATCH_SIZE, placement=placement)


def train(root: str, reader: str, limit: int, seconds: float) -> float:
    """Seeds per second, after three steps."""
    import torch

    import lightning_gnn as lg

    data = datamodule(root, reader, limit)
    model = lg.nn.GNN(data.schema, hidden_size=128, out_size=CLASSES)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch: lg.Batch) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()

    result = time_batches(endless(data.train_dataloader()), step, Length(3, 4, seconds))
    print(f"  {reader}: {data.placement_summary}", file=sys.stderr)
    data.teardown()
    return 1e3 * BATCH_SIZE / result["ms"]


def train_apart(*arguments: Any, group_members: Path | None = None) -> float:
    """`train` in a new process, which first joins the control group if there is one."""

    def join() -> None:
        if group_members:
            group_members.write_text("0")

    command = [sys.executable, __file__, "--train", json.dumps(arguments)]
    return float(subprocess.check_output(command, preexec_fn=join))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--limit", type=int, default=2 * 10**9, help="bytes")
    parser.add_argument("--no-limit", action="store_true")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for each reader")
    parser.add_argument("--prepare", action="store_true", help="only build, and precompute")
    args = parser.parse_args()
    root = prepare_wide(args)
    # A few steps without a limit compile the kernels, and make the aggregate, in the root.
    train_apart(str(root), "placed", args.limit, 0)
    if "precomputed" in args.readers:
        train_apart(str(root), "precomputed", args.limit, 0)
    if args.prepare:
        return
    print("| Reader | Seeds per second | Peak GB |\n|---|---|---|")
    for reader in args.readers:
        forget(list(root.rglob("*.npy")))
        job = str(root), reader, args.limit, args.seconds
        if args.no_limit:
            speed, peak = train_apart(*job), float("nan")
        else:
            with limited(args.limit) as (members, usage):
                speed = train_apart(*job, group_members=members)
                peak = int(usage.read_text()) / 1e9
        print(f"| {READERS[reader]} | {speed:,.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        print(train(*json.loads(sys.argv[2])))
    else:
        main()
