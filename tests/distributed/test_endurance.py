"""Long runs stay level, and killed ones resume exactly. THOROUGH=1 runs both at full length."""

import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch.testing import assert_close

from lightning_gnn.cli.main import main
from tests.helpers import datamodule, homogeneous, predictor, shop_spec, trainer
from tests.processes import THOROUGH, free_port, run, run_ranks

EPOCHS, KILLS = (200, 20) if THOROUGH else (30, 3)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Gauge(L.Callback):
    def __init__(self):
        self.levels, self.process = [], psutil.Process()

    def on_train_epoch_start(self, trainer, _):
        memory = self.process.memory_info()
        private = memory.rss - memory.shared
        self.levels.append((private, self.process.num_threads(), self.process.num_fds()))


def long_run(size, folder):
    data = datamodule(homogeneous(20_000, 200_000, train=1200), [10, 10], 150)
    model, gauge = predictor(data, hidden_size=32), Gauge()
    # Every third epoch is abandoned, with batches in flight.
    model.on_train_batch_start = lambda _, i: -1 if model.current_epoch % 3 == i == 1 else None
    options = {"devices": size, "strategy": "ddp_cooperative", "max_epochs": EPOCHS}
    trainer(callbacks=[gauge], **options).fit(model, data)
    return gauge.levels


def test_memory_threads_and_descriptors_stay_level(tmp_path):
    for levels in run_ranks(long_run, 2, tmp_path):
        early, late = torch.tensor(levels[EPOCHS // 3 :]).tensor_split(2)
        print(early.amax(0).tolist(), late.amax(0).tolist())
        assert len(levels) == EPOCHS
        assert (late.amax(0) - early.amax(0) <= torch.tensor([10**7, 2, 0])).all()


def fit(ranks, folder, overrides, stop=None):
    """In forked ranks. `stop` has a signal, the ranks that get it, and the seconds from their first
    checkpoint until then.
    """
    last, port, pids = Path(folder, "checkpoints/last.ckpt"), free_port(), []
    line = ["fit", "data.source=graph.yaml", "checkpoint_every=1", *overrides]
    line += [f"data.batch_size={6 // ranks}", f"trainer.devices={ranks}", f"output_dir={folder}"]
    line += [f"trainer.max_epochs={KILLS}", "trainer.precision=64-true", "trainer.accelerator=cpu"]
    line += ["trainer.enable_progress_bar=false", *[f"ckpt_path={last}"] * last.exists()]
    line += ["trainer.strategy=ddp_cooperative"] * (ranks > 1)
    before = last.exists() and last.stat().st_mtime_ns
    for rank in range(ranks):
        if not (pid := os.fork()):
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            os.environ["LOCAL_RANK"], rank_zero_only.rank = str(rank), rank
            try:
                main(line)
            except SystemExit as stopped:
                os._exit(stopped.code)
            os._exit(0)
        pids.append(pid)
    expected = 0
    if stop:
        number, targets, seconds = stop
        while (last.exists() and last.stat().st_mtime_ns) == before:
            time.sleep(0.002)
        time.sleep(seconds)
        for pid in pids[targets]:
            os.kill(pid, number)
        expected = 143 if number == signal.SIGTERM else -number
    codes = {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids}
    assert codes == {expected}, (stop, codes)


def at_other_world_sizes(parts, moments):
    overrides = ["model.dropout=0"]
    fit(1, "whole", overrides)
    for kill in range(KILLS):
        stop = (signal.SIGKILL, slice(None), moments.uniform(0, 0.08))
        fit(1 if kill % 4 == 1 else 2, parts, overrides, stop)
    fit(2, parts, overrides)


def with_dropout_and_accumulation(parts, moments):
    overrides = ["model.dropout=0.5", "trainer.accumulate_grad_batches=2"]
    signals = [(signal.SIGKILL, slice(None)), (signal.SIGTERM, slice(1, 2))]
    signals += [(signal.SIGKILL, slice(None)), (signal.SIGTERM, slice(None))]
    fit(2, "whole", overrides)
    for kill in range(KILLS):
        fit(2, parts, overrides, (*signals[kill % 4], moments.uniform(0, 0.08)))
    fit(2, parts, overrides)


@pytest.mark.parametrize(
    ("kills", "steps", "tolerance"),
    [(at_other_world_sizes, 9, 1e-9), (with_dropout_and_accumulation, 5, 0)],
)
def test_killed_runs_resume_exactly(tmp_path, kills, steps, tolerance):
    shop_spec(tmp_path, items=100)
    # In memory where that can be had, and so on another file system than the temporary folder.
    elsewhere = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path
    with tempfile.TemporaryDirectory(dir=elsewhere) as folder:
        run(sys.executable, "-m", __name__, kills.__name__, folder, timeout=500, fork=True)
        whole, parts = (torch.load(f"{name}/checkpoints/last.ckpt") for name in ("whole", folder))
        scores = [json.loads(Path(name, "metrics.json").read_text()) for name in ("whole", folder)]
    assert parts["global_step"] == whole["global_step"] == steps * KILLS
    assert_close(parts["state_dict"], whole["state_dict"], rtol=0, atol=tolerance)
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], random.Random(0))
