"""Time lightning_gnn beside GraphBolt and PyG on one workload, taking turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from peers import TUNED_ALLOCATOR, python_of
from workload import BATCH_SIZE, add_options, prepare, prepare_typed

HERE = Path(__file__).parent
OURS = "lightning_gnn"
PEERS = ("graphbolt", "graphbolt-tuned", "pyg")
# Batches of warm-up and of measurement, for a peer. Ours runs more, to be timed for about as long.
STAGES = {"sample": (4, 16), "fetch": (4, 10), "train": (2, 4)}
STAGES |= {"link-sample": (4, 30), "link-fetch": (4, 20), "labor-sample": (4, 12)}
STAGES |= {"typed-sample": (4, 12), "typed-fetch": (4, 10), "products": (2, 4)}
STAGES |= {"shadow-sample": (4, 12), "gat-train": (2, 4), "pyg-gat-train": (2, 4)}
OURS_FACTOR = dict.fromkeys(STAGES, 10) | {"fetch": 8, "train": 3, "products": 3}
OURS_FACTOR |= {"gat-train": 3, "pyg-gat-train": 1}
LACKS = {"pyg": ("link-fetch", "labor-sample", "products"), "graphbolt": ("products",)}
# Each one's stages, and how many times as many batches it is timed for.
WORKLOADS = {
    "standard": ("sample fetch train products", 1),
    "links": ("link-sample link-fetch labor-sample", 1),
    "shadow": ("shadow-sample", 1),
    "attention": ("train gat-train pyg-gat-train", 1),
    "small": ("sample fetch train", 8),
    "typed": ("typed-sample typed-fetch", 1),
    "tolokers": ("sample fetch train", 3),
    "ogbl_ddi": ("link-sample", 4),
}


class Contestant:
    """A process that waits, idle, until it is asked for a measurement."""

    def __init__(self, name: str, build: Path, envs: Path, workload: str) -> None:
        self.name, self._factor = name, WORKLOADS[workload][1]
        peer = name.removesuffix("-tuned")
        python = sys.executable if name == OURS else python_of(peer, envs)
        env = {**os.environ, "DGLBACKEND": "pytorch", "PYTHONWARNINGS": "ignore"}
        env |= {"GLIBC_TUNABLES": TUNED_ALLOCATOR} if name.endswith("-tuned") else {}
        script = HERE / f"run_{'ours' if name == OURS else peer}.py"
        self._process = subprocess.Popen(
            [python, script, build, str(32 if workload == "small" else BATCH_SIZE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env,
        )
        self._reply()

    def measure(self, stage: str, setting: dict[str, int]) -> dict[str, float]:
        warmup, count = STAGES[stage]
        count *= self._factor * (OURS_FACTOR[stage] if self.name == OURS else 1)
        request = {"stage": stage, "warmup": warmup, "count": count, **setting}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        result = self._reply()
        print(f"  {self.name:16}{stage:13}{result['ms']:8.1f} ms  {setting or ''}", flush=True)
        return result

    def best_setting(self, stage: str) -> dict[str, int]:
        if self.name == OURS:
            return {}
        cores = len(os.sched_getaffinity(0))
        pairs = sorted({(0, 1), (0, cores), (max(cores // 2, 1), cores), (cores, cores)})
        settings = [{"workers": workers, "threads": threads} for workers, threads in pairs]
        return min(settings, key=lambda setting: self.measure(stage, setting)["ms"])

    def close(self) -> None:
        self._process.communicate()

    def _reply(self) -> dict[str, float]:
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{self.name} failed: see its error above.")
        return json.loads(line)


def report(results: dict[tuple[str, str], list[dict[str, Any]]], settings: dict[Any, Any]) -> None:
    print(
        "\n| Stage | Loader | ms per batch (range) | Ours is | Nodes | Edges | Workers, threads |"
    )
    print("|---|---|---|---|---|---|---|")
    for (stage, name), runs in results.items():
        times = [run["ms"] for run in runs]
        median = statistics.median(times)
        ratio = median / statistics.median(run["ms"] for run in results[stage, OURS])
        nodes, edges = (statistics.mean(run[key] for run in runs) for key in ("nodes", "edges"))
        setting = ", ".join(map(str, settings[stage, name].values())) or "defaults"
        print(
            f"| {stage} | {name} | {median:,.1f} ({min(times):,.1f} to {max(times):,.1f}) | "
            f"{ratio:.1f}x | {nodes:,.0f} | {edges:,.0f} | {setting} |"
        )


def dataset(args: argparse.Namespace) -> Any:
    import lightning_gnn as lg

    if args.workload not in ("tolokers", "ogbl_ddi"):
        return prepare_typed(args) if args.workload == "typed" else prepare(args)
    if not (folder := os.environ.get("LIGHTNING_GNN_DATA")):
        sys.exit("Skipped: LIGHTNING_GNN_DATA is not set.")
    return lg.build_dataset(Path(folder, args.workload), args.work / args.workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--peers", nargs="*", choices=(*PEERS, "pyg_shadow"))
    parser.add_argument("--workload", choices=WORKLOADS, default="standard")
    parser.add_argument("--stages", nargs="*", choices=list(STAGES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-epochs", type=int, default=4)
    args = parser.parse_args()
    build, stages = dataset(args).path, args.stages or WORKLOADS[args.workload][0].split()

    peers = args.peers
    if peers is None:
        peers = {"shadow": ["pyg_shadow"], "attention": []}.get(args.workload, PEERS)
    names, envs = (OURS, *peers), args.envs.absolute()
    contestants = [Contestant(name, build, envs, args.workload) for name in names]
    print("Finding each peer's best setting")
    turns = [(stage, c) for stage in stages for c in contestants]
    turns = [(stage, c) for stage, c in turns if stage not in LACKS.get(c.name.split("-")[0], ())]
    settings = {(stage, c.name): c.best_setting(stage) for stage, c in turns}
    results: dict[tuple[str, str], list[dict[str, Any]]] = {key: [] for key in settings}
    for number in range(args.rounds):
        print(f"Round {number + 1}")
        for stage, c in turns:
            results[stage, c.name].append(c.measure(stage, settings[stage, c.name]))
    for contestant in contestants:
        contestant.close()
    report(results, settings)
    if not args.memory_epochs or args.workload != "standard":
        return

    command = [sys.executable, HERE / "memory.py", build, str(args.memory_epochs)]
    peaks = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print("\nPeak private memory by epoch, GB:", ", ".join(f"{peak / 1e9:.3f}" for peak in peaks))


if __name__ == "__main__":
    main()
