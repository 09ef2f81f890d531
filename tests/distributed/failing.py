"""A cooperative run in which one rank fails: `failing.py FAULT RANK STRATEGY DEVICES`."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning_gnn as lg
from lightning_gnn.distributed import watchdog
from lightning_gnn.loading.pipeline import Pipeline
from tests.helpers import datamodule, homogeneous, trainer


def fail(*_):
    Path("failed-at").write_text(str(time.time()))
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ArithmeticError("the first error")


class Model(lg.NodePredictor):
    def training_step(self, batch, index):
        fault, mine = sys.argv[1], self.global_rank == int(sys.argv[2])
        if index == 2 and mine and fault in ("sample", "fetch"):
            setattr(Pipeline, fault, fail)
        elif index == 2 and mine and fault != "none":
            fail()
        elif index == 2 and fault == "stuck":
            watchdog.GRACE_SECONDS = 2
            time.sleep(600)  # deaf to its sockets, like a rank that waits in an NCCL kernel
        return super().training_step(batch, index)


if __name__ == "__main__":
    data = datamodule(homogeneous(), batch_size=2)
    run = trainer(devices=int(sys.argv[4]), strategy=sys.argv[3], max_epochs=2)
    run.fit(Model(data.schema, hidden_size=4), data)
    print("finished", sorted(run.callback_metrics))
