"""The comparison's side of a contestant: its process, how long it is timed, and its setting."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from peers import TUNED_ALLOCATOR, python_of
from stages import GRAPHBOLT, OURS, TUNED, Stage
from stopwatch import Length, Result

Setting = dict[str, int]  # a peer's workers and threads

# By action: the batches of warm-up, and the fewest that are timed in a round.
BATCHES = {"sample": (4, 12), "fetch": (4, 8), "train": (2, 4), "products": (2, 4)}
SLOW_LENGTH = Length(warmup=1, batches=2, seconds=0)
# A longer step is nearly all model, which neither one thread nor more workers can speed up.
LONG_STEP_MS = 5000


def round_length(stage: Stage, name: str) -> Length:
    if name in stage.slow:
        return SLOW_LENGTH
    return Length(*BATCHES[stage.action], stage.seconds)


def trial_length(stage: Stage, name: str) -> Length:
    """A trial of a setting is about half of a round."""
    if name in stage.slow:
        return SLOW_LENGTH
    _, batches = BATCHES[stage.action]
    return Length(2, batches // 2, stage.seconds / 3)


def settings_to_try() -> list[Setting]:
    """Those that give a model every core come first."""
    cores = len(os.sched_getaffinity(0))
    pairs = dict.fromkeys([(0, cores), (max(cores // 2, 1), cores), (0, 1), (cores, cores)])
    return [{"workers": workers, "threads": threads} for workers, threads in pairs]


class Contestant:
    """A process that holds one dataset and waits, idle, until it is asked for a measurement."""

    def __init__(self, name: str, build: Path, envs: Path) -> None:
        self.name = name
        env = {**os.environ, "DGLBACKEND": "pytorch", "PYTHONWARNINGS": "ignore"}
        library = name
        if name == TUNED:
            library = GRAPHBOLT
            env["GLIBC_TUNABLES"] = TUNED_ALLOCATOR
        if name == OURS:
            python, script = sys.executable, "run_ours.py"
        else:
            python, script = python_of(library, envs), f"run_{library}.py"
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name(script), build],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env,
        )
        self.versions = self._reply()

    def best_setting(self, stage: Stage) -> Setting:
        """Ours keeps its defaults."""
        if self.name == OURS:
            return {}
        length = trial_length(stage, self.name)
        settings, times = settings_to_try(), []
        for setting in settings:
            times.append(self._ask(stage, length, setting)["ms"])
            if stage.action == "train" and len(times) == 2 and min(times) > LONG_STEP_MS:
                break
        return settings[times.index(min(times))]

    def measure(self, stage: Stage, setting: Setting) -> Result:
        return self._ask(stage, round_length(stage, self.name), setting)

    def close(self) -> None:
        self._process.communicate()

    def _ask(self, stage: Stage, length: Length, setting: Setting) -> Result:
        request = {"stage": asdict(stage), "length": asdict(length), "setting": setting}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        result = self._reply()
        progress = f"  {self.name:16}{stage.name:24}{result['ms']:8.1f} ms  {setting or ''}"
        print(progress, file=sys.stderr)
        return result

    def _reply(self) -> dict[str, Any]:
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{self.name} failed: see its error above.")
        return json.loads(line)
