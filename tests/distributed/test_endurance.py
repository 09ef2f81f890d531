"""Long runs stay level, and killed ones resume exactly. THOROUGH=1 runs both at full length."""

import os
import random
import signal
import sys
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


def fit(ranks, folder, kill_after=None):
    """In forked ranks, which die together some seconds after their first checkpoint."""
    last, port, pids = Path(folder, "checkpoints/last.ckpt"), free_port(), []
    line = ["fit", "data.source=graph.yaml", "model.dropout=0", "checkpoint_every=1"]
    line += [f"data.batch_size={6 // ranks}", f"trainer.devices={ranks}", f"output_dir={folder}"]
    line += [f"trainer.max_epochs={KILLS}", "trainer.precision=64-true", "trainer.accelerator=cpu"]
    line += ["trainer.enable_progress_bar=false", *[f"ckpt_path={last}"] * last.exists()]
    line += ["trainer.strategy=ddp_cooperative"] * (ranks > 1)
    before = last.exists() and last.stat().st_mtime_ns
    for rank in range(ranks):
        if not (pid := os.fork()):
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            os.environ["LOCAL_RANK"], rank_zero_only.rank = str(rank), rank
            main(line)
            os._exit(0)
        pids.append(pid)
    if kill_after is not None:
        while (last.exists() and last.stat().st_mtime_ns) == before:
            time.sleep(0.002)
        time.sleep(kill_after)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    codes = {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids}
    assert codes == {0 if kill_after is None else -signal.SIGKILL}


def test_killed_runs_resume_exactly_also_at_another_world_size(tmp_path):
    shop_spec(tmp_path, items=100)
    run(sys.executable, "-m", __name__, timeout=500, fork=True)
    whole, parts = (torch.load(f"{name}/checkpoints/last.ckpt") for name in ("whole", "parts"))
    assert parts["global_step"] == whole["global_step"] == 9 * KILLS
    assert_close(parts["state_dict"], whole["state_dict"], rtol=0, atol=1e-9)


if __name__ == "__main__":
    fit(1, "whole")
    moments = random.Random(0)
    for kill in range(KILLS):
        fit(1 if kill % 4 == 1 else 2, "parts", moments.uniform(0, 0.08))
    fit(2, "parts")
