"""Plain against cooperative DDP on the standard workload, with gloo ranks on this machine's CPU."""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import lightning as L
import torch.distributed as dist
from run_ours import QUIET, Model, count_inputs, datamodule
from stopwatch import Length, Stopwatch
from workload import add_options, prepare

import lightning_gnn as lg

WARMUP = 3
# The cooperative strategy's options, or None for plain DDP.
STRATEGIES: dict[str, dict[str, str] | None] = {
    "ddp": None,
    "read": {"input_rows": "read"},
    "exchange": {"input_rows": "exchange"},
    "bfloat16": {"input_rows": "read", "row_dtype": "bfloat16"},
}


class Recorder(L.Callback):
    """Notes when each step ends, and the input nodes of those that are not timed."""

    def __init__(self, steps: int) -> None:
        self.watch = Stopwatch(Length(WARMUP, steps, seconds=0))
        self.rows: list[int] = []

    def on_train_batch_end(
        self, trainer: Any, model: Any, outputs: Any, batch: Any, _: int
    ) -> None:
        if len(self.rows) < WARMUP:  # counting them is work that a step may skip
            self.rows.append(count_inputs(batch))
        self.watch.lap()

    def summary(self) -> dict[str, float]:
        return self.watch.result() | {"nodes": statistics.mean(self.rows)}


def run_rank(build: Path, name: str, features: str, steps: int) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    data = datamodule(build, placement=lg.Placement(features=features))
    size, cooperation = int(os.environ["WORLD_SIZE"]), STRATEGIES[name]
    strategy = "ddp" if cooperation is None else lg.CooperativeDDPStrategy(**cooperation)
    model, recorder = Model(data.schema, "sage"), Recorder(steps)
    options = {"devices": size, "strategy": strategy, "max_steps": WARMUP + steps}
    trainer = L.Trainer(accelerator="cpu", callbacks=[recorder], **options, **QUIET)
    trainer.fit(model, data)
    everyone = [{}] * size
    dist.all_gather_object(everyone, recorder.summary())
    if trainer.is_global_zero:
        sent = float(trainer.callback_metrics.get("cooperation/bytes_exchanged", 0))
        result = {"ms": max(rank["ms"] for rank in everyone), "bytes": sent / (WARMUP + steps)}
        print(json.dumps(result | {"rows": [rank["nodes"] for rank in everyone]}))


def launch(build: Path, strategy: str, ranks: int, args: argparse.Namespace) -> dict:
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [__file__, "--rank-of", str(build), strategy]
    script += ["--steps", str(args.steps), "--features", args.features]
    threads = max(len(os.sched_getaffinity(0)) // ranks, 1)
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, f"--nproc-per-node={ranks}", *script],
        env={**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONWARNINGS": "ignore"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--partitioner", choices=["hash", "metis"], help="one partition a rank")
    parser.add_argument("--features", choices=["auto", "disk"], default="auto")
    others = list(STRATEGIES)[1:]
    parser.add_argument("--beside-ddp", nargs="+", choices=others, default=others)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        run_rank(Path(args.rank_of[0]), args.rank_of[1], args.features, args.steps)
        return
    print(
        "| Ranks | Strategy | Rows per step | Fewer by | Busiest / mean | MB sent | ms per step |"
    )
    print("|---|---|---|---|---|---|---|")
    for ranks in args.sizes:
        options = {"partitioner": args.partitioner, "partitions": ranks} if args.partitioner else {}
        build = prepare(
            args, f"{args.partitioner}-{ranks}" if options else "dataset", **options
        ).path
        results = {s: launch(build, s, ranks, args) for s in ("ddp", *args.beside_ddp)}
        for strategy, result in results.items():
            rows = result["rows"]
            print(
                f"| {ranks} | {strategy} | {sum(rows):,.0f} | "
                f"{sum(results['ddp']['rows']) / sum(rows):.2f}x | "
                f"{max(rows) / statistics.mean(rows):.3f} | {result['bytes'] / 1e6:,.0f} | "
                f"{result['ms']:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
