"""Time lightning_gnn beside GraphBolt and PyG, taking turns. stages.py lists what is measured.

Tables go to standard output, progress to standard error, and all figures to a JSON file.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import graphs
import report
from contestant import Contestant
from stages import OURS, PEERS, WORKLOADS, Stage
from workload import add_options

Turn = tuple[Stage, str]  # with a contestant's name


class Field:
    """The running contestants. Each is started once for a dataset, when it is first needed."""

    def __init__(self, builds: dict[str, Path], envs: Path) -> None:
        self.versions: dict[str, dict[str, str]] = {}
        self._builds = builds
        self._envs = envs
        self._running: dict[tuple[str, str], Contestant] = {}

    def get(self, stage: Stage, name: str) -> Contestant:
        key = stage.dataset, name
        if key not in self._running:
            self._running[key] = Contestant(name, self._builds[stage.dataset], self._envs)
            self.versions[name] = self._running[key].versions
        return self._running[key]

    def keep_only(self, turns: list[Turn]) -> None:
        """End those that have none of these turns, which frees their memory."""
        needed = {(stage.dataset, name) for stage, name in turns}
        for key in set(self._running) - needed:
            self._running.pop(key).close()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    names = sorted({stage.name for workload in WORKLOADS.values() for stage in workload.stages})
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--stages", nargs="+", choices=names, default=names, metavar="STAGE")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-epochs", type=int, default=4, help="of the standard workload")
    parser.add_argument("--prepare", action="store_true", help="only build the datasets")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def plan_turns(args: argparse.Namespace) -> dict[str, list[Turn]]:
    """The turns of one round, for each workload that is to run."""
    plan = {}
    for name, workload in WORKLOADS.items():
        stages = [stage for stage in workload.stages if stage.name in args.stages]
        if name not in args.workload or not stages:
            continue
        if not all(graphs.is_available(stage.dataset) for stage in stages):
            print(f"Skipped {name}: LIGHTNING_GNN_DATA is not set.")
            continue
        plan[name] = []
        for stage in stages:
            peers = [peer for peer in stage.peers if peer in args.peers]
            plan[name] += [(stage, contestant) for contestant in (OURS, *peers)]
    return plan


def build_datasets(plan: dict[str, list[Turn]], args: argparse.Namespace) -> dict[str, Path]:
    builds = {}
    for name in sorted({stage.dataset for turns in plan.values() for stage, _ in turns}):
        print(f"Preparing {name}", file=sys.stderr)
        builds[name] = graphs.BUILDERS[name](args).path
    os.sync()  # so that nothing is still being written during the timing
    return builds


def take_turns(turns: list[Turn], field: Field, rounds: int) -> list[report.Row]:
    contestants = [field.get(stage, name) for stage, name in turns]
    stages = [stage for stage, _ in turns]
    print("Finding each peer's best setting", file=sys.stderr)
    settings = [each.best_setting(stage) for each, stage in zip(contestants, stages)]
    results: list[list[dict[str, float]]] = [[] for _ in turns]
    for number in range(rounds):
        print(f"Round {number + 1}", file=sys.stderr)
        for contestant, stage, setting, own in zip(contestants, stages, settings, results):
            own.append(contestant.measure(stage, setting))
    return [report.make_row(*turn, *rest) for turn, *rest in zip(turns, settings, results)]


def private_gigabytes(build: Path, epochs: int) -> list[float]:
    command = [sys.executable, Path(__file__).with_name("memory.py"), build, str(epochs)]
    return [peak / 1e9 for peak in json.loads(subprocess.check_output(command))]


def main() -> None:
    args = parse_arguments()
    plan = plan_turns(args)
    if not plan:
        sys.exit("Nothing to measure: no workload that can run has those stages.")
    builds = build_datasets(plan, args)
    if args.prepare:
        return

    field = Field(builds, args.envs.absolute())
    path = args.work / time.strftime("results-%Y%m%d-%H%M%S.json")
    saved: dict[str, Any] = {
        "machine": report.describe_machine(),
        "commit": report.current_commit(),
        "scale": args.scale,
        "versions": field.versions,
        "workloads": {},
    }
    for name in list(plan):
        start = time.perf_counter()
        rows = take_turns(plan.pop(name), field, args.rounds)
        field.keep_only([turn for turns in plan.values() for turn in turns])
        figures = {"rows": rows, "ratios": report.work_out(WORKLOADS[name].ratios, rows)}
        if name == "standard" and args.memory_epochs:
            figures["private_gb"] = private_gigabytes(builds["standard"], args.memory_epochs)
        saved["workloads"][name] = figures | {"seconds": time.perf_counter() - start}
        path.write_text(json.dumps(saved, indent=1))
        print(f"\n{report.markdown(name, figures)}\n", flush=True)
    machine = saved["machine"]
    print(f"On {machine['cores']} cores of {machine['processor']}. All figures are in {path}")


if __name__ == "__main__":
    main()
