"""A fit that is stopped at any moment and resumed must equal one that is not."""

import errno
import itertools
import os
import random
import signal
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.testing import assert_close

import lightning_gnn as lg
from tests.helpers import batch_hash, datamodule, homogeneous, predictor, trainer

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


class Noisy(lg.NodePredictor):
    """Draws from every global generator, and halves its rate after each epoch but the first."""

    def training_step(self, batch, index):
        return super().training_step(batch, index) * (1 + random.random() + np.random.randn() ** 2)

    def validation_step(self, batch, index):
        torch.rand(1)
        super().validation_step(batch, index)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": "val/loss"}]


class Scores(L.Callback):
    def __init__(self, seen):
        self.seen = seen

    def on_validation_end(self, trainer, _):
        if not trainer.sanity_checking:
            self.seen.append((trainer.global_step, float(trainer.callback_metrics["val/loss"])))


def fit(*callbacks, resume=None, **options):
    """Three epochs of five batches, with two batches of validation."""
    data = datamodule(homogeneous(train=40, val=12), prefetch=0)
    L.seed_everything(1 if resume else 0, verbose=False)
    model = Noisy(data.schema, hidden_size=8, dropout=0.5)
    options = {"max_epochs": 3, "enable_checkpointing": True, **options}
    saver = [] if any(isinstance(each, ModelCheckpoint) for each in callbacks) else [NoSaver()]
    run = trainer(callbacks=[*callbacks, *saver], **options)
    run.fit(model, data, ckpt_path=resume, weights_only=True)
    return model.state_dict(), run.optimizers[0].param_groups[0]["lr"], run.global_step


class NoSaver(L.pytorch.callbacks.Checkpoint):
    pass


class Terminator(L.Callback):
    """Sends this process SIGTERM after so many batches, of training or validation."""

    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, *_):
        self.batches -= not trainer.sanity_checking
        if self.batches == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    on_validation_batch_end = on_train_batch_end


@pytest.fixture(autouse=True)
def _no_global_seed():
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 2},
        {"val_check_interval": 3, "accumulate_grad_batches": 2},
        {"max_steps": 14, "val_check_interval": 2},
        {"limit_train_batches": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("moments", [[1, 3, 1, 3], [5, 2, 4], [6, 3, 1]], ids=str)
def test_sigterm_saves_where_a_run_resumes_exactly(options, moments):
    expected_scores, scores, path = [], [], None
    expected = fit(Scores(expected_scores), **options)
    for batches in moments:
        with pytest.raises(SystemExit) as stop:
            fit(
                Scores(scores),
                Terminator(batches),
                lg.SaveLast("last.ckpt"),
                resume=path,
                **options,
            )
        assert stop.value.code == 143
        path = "last.ckpt"
    assert_close(fit(Scores(scores), resume=path, **options), expected, rtol=0, atol=0)
    assert scores == expected_scores
    assert expected[1] < 0.003
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    "saving",
    [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}, {}],
    ids=["step", "validation", "epoch"],
)
def test_lightnings_own_checkpoints_resume_exactly(saving):
    options = {"accumulate_grad_batches": 2}
    expected = fit(ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving), **options)
    for path in sorted(Path("saved").iterdir())[:-1]:
        assert_close(fit(resume=path, **options), expected, rtol=0, atol=0)


class Killer(L.Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_start(self, *_):
        self.batches -= 1
        if self.batches < 0:
            raise KeyError


@pytest.mark.parametrize(
    "saver",
    [
        lambda: lg.SaveLast("last.ckpt", every=1),
        lambda: ModelCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False),
    ],
)
def test_a_resumed_run_saves_no_half_accumulated_step(saver):
    options, path = {"accumulate_grad_batches": 2}, None
    for batches in (3, 1):
        with pytest.raises(KeyError):
            fit(Killer(batches), saver(), resume=path, **options)
        path = "last.ckpt"
    assert_close(fit(resume=path, **options), fit(**options), rtol=0, atol=0)


def test_a_checkpoint_between_optimiser_steps_is_pointed_out():
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3}
    fit(ModelCheckpoint(".", "{step}", save_top_k=-1), **options)
    with pytest.warns(UserWarning, match="accumulated are lost"):
        fit(resume="step=1.ckpt", **options)


def test_a_stop_by_the_clock_waits_for_the_optimiser_step():
    class Clock(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    options = {"accumulate_grad_batches": 2, "check_val_every_n_epoch": 1}
    assert fit(Clock(), lg.SaveLast("last.ckpt"), **options)[2] == 1
    assert torch.load("last.ckpt")["GraphDataModule"]["cursor"]["step"] == 2


def test_a_run_that_stopped_early_stays_stopped():
    def stopper():
        return EarlyStopping("val/loss", min_delta=10, patience=1)

    expected = fit(stopper(), lg.SaveLast("last.ckpt"), max_epochs=9)
    assert expected[2] == 10
    assert_close(fit(stopper(), resume="last.ckpt", max_epochs=9)[::2], expected[::2])
    assert fit(resume="last.ckpt")[2] == 15
    patient = EarlyStopping("val/loss", min_delta=10, patience=3)
    assert fit(patient, resume="last.ckpt", max_epochs=9)[2] == 20


def test_sigterm_is_heeded_while_min_epochs_keeps_a_stopped_fit_going():
    callbacks = [EarlyStopping("val/loss", min_delta=10, patience=1), Terminator(16)]
    with pytest.raises(SystemExit):
        fit(*callbacks, lg.SaveLast("last.ckpt"), min_epochs=5, max_epochs=9)
    assert torch.load("last.ckpt")["global_step"] == 12


def test_sigterm_is_no_success_without_a_saver_either():
    with pytest.raises(SystemExit) as stop:
        fit(Terminator(2))
    assert stop.value.code == 143


class OnSeveral(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(9))
        self.seen = []

    def training_step(self, batches, _):
        self.seen.append([batch and batch_hash(batch) for batch in batches])
        return torch.nn.functional.dropout(self.weight).sum()

    def configure_optimizers(self):
        _ = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
@pytest.mark.parametrize("form", ["loaders", "datamodule"])
def test_combined_loaders_resume_exactly(mode, form):
    class Both(lg.GraphDataModule):
        def train_dataloader(self):
            others = [self.with_task(lg.NodeTask(train=range(n))) for n in (24, 56)]
            loaders = map(lg.GraphDataModule.train_dataloader, [self, *others])
            return CombinedLoader(list(loaders), mode)

    def fit(resume=None):
        data, model = Both(homogeneous(train=16), batch_size=8, prefetch=0), OnSeveral()
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
        callbacks = [lg.ExactResume()] if resume else [lg.ExactResume(), saver]
        run = trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=not resume)
        run.fit(model, data if form == "datamodule" else data.train_dataloader(), ckpt_path=resume)
        return model.seen, model.weight

    seen, weight = fit()
    assert len(seen) == (4 if mode == "min_size" else 14)
    for step in range(1, len(seen)):
        rest, resumed_weight = fit(f"saved/step={step}.ckpt")
        assert rest == seen[step:], step
        assert torch.equal(resumed_weight, weight)


def test_a_failed_save_names_its_path_and_keeps_the_last_checkpoint(monkeypatch):
    data, run = datamodule(homogeneous()), trainer()
    run.fit(predictor(data), data)
    run.save_checkpoint("run/last.ckpt")
    before = Path("run/last.ckpt").read_bytes()

    def full(_):
        assert Path("run/last.ckpt").read_bytes() == before  # as a kill would leave it
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left on device.*run/last.ckpt"):
        run.save_checkpoint("run/last.ckpt")
    assert os.listdir("run") == ["last.ckpt"]
    assert Path("run/last.ckpt").read_bytes() == before


@pytest.mark.parametrize("export", [lg.predict, lg.embed])
def test_sigterm_ends_an_export_and_keeps_the_earlier_one(export):
    data = datamodule(homogeneous())
    model, calls = predictor(data), itertools.count()
    folder = export(model, data, "out")
    before = {path: path.read_bytes() for path in folder.iterdir()}

    def terminate(*_):
        if next(calls) == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    model.gnn.layers[0].register_forward_hook(terminate)
    with pytest.raises(SystemExit) as stop:
        export(model, data, "out")
    assert (stop.value.code, next(calls)) == (143, 1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
