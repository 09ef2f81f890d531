"""Test scores of the shipped experiments, over several seeds, through the command line.

The graphs are in the folder that LIGHTNING_GNN_DATA names. Further arguments are overrides.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

METRICS = {"cora": "test/accuracy", "tolokers": "test/auroc", "acm": "test/accuracy"}


def score(name: str, seed: int, overrides: list[str]) -> float:
    source = Path(os.environ["LIGHTNING_GNN_DATA"], name, "graph.yaml")
    with tempfile.TemporaryDirectory() as folder:
        line = [f"experiment={name}", f"data.source={source}", f"seed={seed}", *overrides]
        command = [sys.executable, "-m", "lightning_gnn", "fit", *line, f"output_dir={folder}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(Path(folder, "metrics.json").read_text())[METRICS[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--graphs", default=",".join(METRICS))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    if not os.environ.get("LIGHTNING_GNN_DATA"):
        print("Skipped: LIGHTNING_GNN_DATA is not set.")
        return
    for name in args.graphs.split(","):
        scores = [score(name, seed, args.overrides) for seed in range(args.seeds)]
        each = ", ".join(f"{value:.4f}" for value in scores)
        print(f"{name} {METRICS[name]}: mean {statistics.mean(scores):.4f} ({each})", flush=True)


if __name__ == "__main__":
    main()
