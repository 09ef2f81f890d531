"""A cooperative run in which one rank fails: `failing.py FAULT RANK STRATEGY DEVICES`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import lightning_gnn as lg
from lightning_gnn.distributed import watchdog
from lightning_gnn.loading.pipeline import Pipeline
from tests.helpers import datamodule, homogeneous, trainer


def fail(*_):
    Path("failed-at").write_text(str(time.time()))
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ArithmeticError("the first error")


def other_width(batch):
    batch.blocks[1].inputs(torch.zeros(len(batch.blocks[0].dst_ids), 9, requires_grad=True))


def skipped_block(batch):
    batch.outputs(torch.zeros(len(batch.blocks[1].dst_ids), 4, requires_grad=True))


STRAYS = {"other width": other_width, "skipped block": skipped_block}


class Model(lg.NodePredictor):
    takes_unowned_inputs = True  # so that its first exchange needs no agreement

    def validation_step(self, batch, index):
        is_skipped = sys.argv[1] == "skipped step" and index == 2 and self.current_epoch == 1
        if is_skipped:
            watchdog.GRACE_SECONDS = 2
            Path("failed-at").write_text(str(time.time()))
        if not is_skipped or self.global_rank != int(sys.argv[2]):
            super().validation_step(batch, index)

    def training_step(self, batch, index):
        fault, mine = sys.argv[1], self.global_rank == int(sys.argv[2])
        if index == 2 and fault in ("stuck", "teardown", *STRAYS):
            watchdog.GRACE_SECONDS = 2
        if index == 2 and fault == "teardown":
            self.cpu = lambda: time.sleep(600)  # like a copy that is queued behind an NCCL kernel
        if index == 2 and mine and fault in ("sample", "fetch"):
            setattr(Pipeline, fault, fail)
        elif index == 2 and mine and fault in STRAYS:
            Path("failed-at").write_text(str(time.time()))
            STRAYS[fault](batch)
        elif index == 2 and mine and fault not in ("none", "skipped step"):
            fail()
        elif index == 2 and fault == "stuck":
            time.sleep(600)  # deaf to its sockets, like a rank that waits in an NCCL kernel
        return super().training_step(batch, index)


if __name__ == "__main__":
    # Enough seeds that each rank owns some, and so agrees only once.
    data = datamodule(homogeneous(train=100, val=100), batch_size=10)
    run = trainer(devices=int(sys.argv[4]), strategy=sys.argv[3], max_epochs=2)
    run.fit(Model(data.schema, hidden_size=4), data)
    print("finished", sorted(run.callback_metrics))
