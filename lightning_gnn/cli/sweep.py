"""`--multirun`: one process for each job.

Within one process, a job's DDP ranks would each run the whole sweep again.
"""

import itertools
import logging
import signal
import subprocess
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from lightning_gnn.cli.config import compose_config, parse_overrides, quote
from lightning_gnn.errors import InputError
from lightning_gnn.lightning_glue.stopping import TERMINATED

log = logging.getLogger(__name__)
_FOLDER_KEYS = ("output_dir", "hydra.sweep.dir")


def run_sweep(command: str, overrides: Sequence[str], config_dir: str | None) -> int:
    """Run every combination, each in a numbered folder. Returns 1 if any of them failed."""
    folder = Path("multirun", f"{datetime.now():%Y-%m-%d/%H-%M-%S}")
    axes = []
    for override in parse_overrides(overrides):
        if override.key_or_group in _FOLDER_KEYS:
            folder = Path(str(override.value()))
        elif not override.is_sweep_override():
            axes.append([str(override.input_line)])
        elif override.is_discrete_sweep() and not override.is_hydra_override():
            key = override.get_key_element()
            axes.append([f"{key}={value}" for value in override.sweep_string_iterator()])
        else:
            raise InputError(f"Cannot sweep {override.input_line!r}. List the values: key=a,b.")
    jobs = list(itertools.product(*axes))
    for job in jobs:
        compose_config(job, config_dir)  # a mistake in the last job should not wait for the first
    failed = []
    for number, job in enumerate(jobs):
        log.info("Job %d of %d: %s", number + 1, len(jobs), " ".join(job))
        line = [command, *job, f"output_dir={quote(str(folder / str(number)))}"]
        if config_dir:
            line += ["--config-dir", config_dir]
        if _run_job(line):
            failed.append(number + 1)
    if failed:
        log.error("These jobs failed: %s", failed)
    return 1 if failed else 0


def _run_job(arguments: list[str]) -> int:
    """Its exit code. SIGTERM is passed on to it, and ends the sweep when the job has saved."""
    signals = []
    with subprocess.Popen([sys.executable, "-m", "lightning_gnn", *arguments]) as job:

        def forward(number: int, _: object) -> None:
            signals.append(number)
            job.send_signal(number)

        previous = signal.signal(signal.SIGTERM, forward)
        try:
            code = job.wait()
        finally:
            signal.signal(signal.SIGTERM, previous)
    if signals:
        sys.exit(TERMINATED)
    return code
