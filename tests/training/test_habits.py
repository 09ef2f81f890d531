"""The usual ways of driving a DataModule and a module."""

import importlib
import inspect
import sys

import hydra
import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.builder.keywords import BuildKeywords
from lightning_gnn.training.base import GNNOptions
from tests.helpers import (
    WRITES,
    Recorder,
    batch_hash,
    datamodule,
    heterogeneous,
    homogeneous,
    loader_threads,
    predictor,
    shop_spec,
    trainer,
)

TASKS = {
    "node": (lg.NodeTask, lg.NodePredictor),
    "link": (lg.LinkTask, lg.LinkPredictor),
    "anchor": (lg.AnchorTask, lg.AnchorPredictor),
}


def hashes(batches):
    return [batch_hash(batch) for batch in batches]


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_several_loaders_score_as_each_does_alone(kind, stage):
    task, module = TASKS[kind]
    data = datamodule(homogeneous(), task=task(), batch_size=16)
    model, loaders = (
        module(data.schema, hidden_size=8),
        [data.val_dataloader(), data.test_dataloader()],
    )
    together = getattr(trainer(), stage)(model, loaders, verbose=False)
    for number, loader in enumerate(loaders):
        (alone,) = getattr(trainer(), stage)(model, loader, verbose=False)
        named = {f"{name}/dataloader_idx_{number}": value for name, value in alone.items()}
        assert together[number] == pytest.approx(named)


def test_a_fit_validates_and_predicts_on_several_loaders():
    data, run = datamodule(homogeneous()), trainer(limit_val_batches=2)
    model, loaders = predictor(data), [data.val_dataloader(), data.test_dataloader()]
    run.fit(model, data.train_dataloader(), loaders)
    assert {f"val/accuracy/dataloader_idx_{i}" for i in (0, 1)} <= set(run.callback_metrics)
    predictions = run.predict(model, loaders)
    assert [sum(len(batch["ids"]) for batch in each) for each in predictions] == [23, 31]


def test_fabric_gets_the_epochs_of_a_trainer():
    recorder, data = Recorder(), datamodule(homogeneous())
    trainer(max_epochs=2, callbacks=[recorder]).fit(predictor(data), data)
    fabric = L.Fabric(accelerator="cpu")
    data = datamodule(homogeneous())
    train, val = fabric.setup_dataloaders(data.train_dataloader(), data.val_dataloader())
    assert hashes(train) + hashes(train) == [each[2] for each in recorder.batches]
    assert hashes(val) == hashes(data.val_dataloader())
    assert (len(train), len(train.dataset)) == (7, 50)


def test_fabric_saves_and_restores_the_position():
    fabric, (first, second, third) = (
        L.Fabric(accelerator="cpu"),
        [datamodule(homogeneous()) for _ in "abc"],
    )
    list(first.train_dataloader())
    batches = iter(first.train_dataloader())
    next(batches)
    fabric.save("state.ckpt", {"data": first})
    fabric.load("state.ckpt", {"data": second})
    assert hashes(second.train_dataloader()) == hashes(batches)
    fabric.load("state.ckpt", {"data": third})
    with pytest.warns(UserWarning, match="restored to epoch 1, but is now set to epoch 0"):
        list(fabric.setup_dataloaders(third.train_dataloader()))


@pytest.mark.filterwarnings("error:.*(workers|IterableDataset|batch indices)")
def test_lightning_may_rebuild_a_loader_without_changing_it():
    data, recorder = datamodule(homogeneous()), Recorder()
    with pytest.warns(UserWarning, match="overfit"):
        trainer(max_epochs=2, overfit_batches=2, callbacks=[recorder]).fit(predictor(data), data)
    assert recorder.seeds[:2] == recorder.seeds[2:]
    assert len(trainer().predict(predictor(data), data)) == len(data.predict_dataloader())


def test_the_tuner_stops_at_the_number_of_seeds():
    data = datamodule(homogeneous(train=50))
    run, model = trainer(), predictor(data)
    size = Tuner(run).scale_batch_size(model, datamodule=data, steps_per_trial=1)
    assert size == data.batch_size == 64
    run.fit(model, data)
    assert run.global_step == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NodeTask", {"target": ["paper"], "fold": [0, 3]}),
        ("NodeTask", {"train": {"paper": [1, 2, 3]}, "val": {"paper": [4]}}),
        ("LinkTask", {"target": list(WRITES), "split": {"val": 0.2, "test": 0.1}}),
        ("LinkTask", {"target": [list(WRITES), "cites"], "hide": {"writes": "written_by"}}),
        ("AnchorTask", {"target": list(WRITES)}),
    ],
)
def test_hydras_own_lists_and_dicts_do_as_plain_ones(name, options):
    def fit(convert):
        def make(name, *arguments, **keys):
            node = {"_target_": f"lightning_gnn.{name}", **keys}
            return hydra.utils.instantiate(node, *arguments, _convert_=convert)

        sampler = {"_target_": "lightning_gnn.NeighborSampler", "fanouts": [2, {"*": 1}]}
        task = {"_target_": f"lightning_gnn.{name}", **options}
        keys = {"node_features": {"paper": ["x"]}, "edge_features": ["x"], "after_fetch": []}
        data = make("GraphDataModule", heterogeneous(), task=task, sampler=sampler, **keys)
        keys = {"target": options.get("target")} | ({} if name == "NodeTask" else {"ks": [1, 2]})
        torch.manual_seed(0)
        model = hydra.utils.instantiate(
            {"_target_": f"lightning_gnn.{name[:-4]}Predictor", "hidden_size": 4, **keys},
            _partial_=True,
            _convert_=convert,
        )(data.schema)
        run = trainer(limit_val_batches=1)
        run.fit(model, data)
        run.save_checkpoint("saved.ckpt")
        return torch.load("saved.ckpt", weights_only=True)["state_dict"]

    assert_close(fit("none"), fit("all"))


def test_a_spec_may_be_in_hydras_containers(tmp_path):
    spec = yaml.safe_load(shop_spec(tmp_path).read_text())
    data = hydra.utils.instantiate({"_target_": "lightning_gnn.GraphDataModule", "source": spec})
    assert data.graph.num_nodes("n") == 40


class GraphCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.schema", "model.schema", apply_on="instantiate")


@pytest.mark.parametrize("kind", ["Node", "Link", "Anchor"])
def test_lightning_cli_takes_every_option_and_its_own_saved_config(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    module = getattr(lg, f"{kind}Predictor")
    arguments = [
        f"--data.source={shop_spec(tmp_path)}",
        "--data.root=built",
        f"--data.task=lightning_gnn.{kind}Task",
        "--data.task.split={val: 0.3, test: 0.3}",
        "--data.sampler=lightning_gnn.LaborSampler",
        "--data.sampler.fanouts=[2]",
        "--model.layer=gcn",
        "--model.num_layers=1",
        "--model.hidden_size=6",
        "--model.dropout=0.5",
        "--trainer.max_epochs=1",
        "--trainer.enable_progress_bar=false",
        "--seed_everything=1",
    ]
    first = GraphCLI(module, lg.GraphDataModule, args=["fit", *arguments])
    assert (first.model.gnn.out_size, first.model.gnn.dropout) == (6, 0.5)
    assert first.datamodule.graph.path.is_relative_to(tmp_path / "built")
    saved = f"{first.trainer.log_dir}/config.yaml"
    again = GraphCLI(module, lg.GraphDataModule, args=["fit", f"--config={saved}"])
    assert_close(again.model.state_dict(), first.model.state_dict())
    path = first.trainer.checkpoint_callback.best_model_path
    assert_close(module.load_from_checkpoint(path).state_dict(), first.model.state_dict())
    GraphCLI(module, lg.GraphDataModule, args=["test", f"--config={saved}", f"--ckpt_path={path}"])


@pytest.mark.parametrize(
    ("keywords", "function", "skipped"),
    [(GNNOptions, lg.nn.GNN, 2), (BuildKeywords, lg.build_dataset, 1)],
)
def test_the_typed_keywords_are_those_of_their_function(keywords, function, skipped):
    assert list(keywords.__annotations__) == list(inspect.signature(function).parameters)[skipped:]


@pytest.fixture
def pl():
    yield importlib.import_module("pytorch_lightning")
    del sys.modules["pytorch_lightning"]  # or every later module would warn of it


def test_the_old_package_name_is_named_as_the_cause(pl):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            raise AssertionError

        def configure_optimizers(self):
            return None

    class Subclass(pl.Trainer):
        pass

    options = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    with pytest.raises(lg.InputError, match="import lightning.pytorch as pl"):
        pl.Trainer(**options).fit(Module(), datamodule(homogeneous()))
    with pytest.raises(lg.InputError, match="import lightning.pytorch as pl"):
        Subclass(**options).fit(Module(), datamodule=datamodule(homogeneous()))
    with pytest.warns(UserWarning, match="import lightning.pytorch as pl"):
        lg.NodePredictor(homogeneous().schema)


INTERRUPTIONS = {
    "validate": lambda model, data: trainer().validate(model, data, verbose=False),
    "fit": lambda model, data: trainer(max_epochs=2).fit(model, data),
    "predict": lambda model, data: lg.predict(model, data, "out"),
    "embed": lambda model, data: lg.embed(model, data, "out"),
    "teardown": lambda model, data: data.teardown(),
}


@pytest.mark.parametrize("name", INTERRUPTIONS)
@pytest.mark.parametrize("split", ["train", "test"])
def test_a_pass_goes_on_after_another_run(name, split):
    expected = hashes(getattr(datamodule(homogeneous()), f"{split}_dataloader")())
    data, seen = datamodule(homogeneous()), []
    for batch in getattr(data, f"{split}_dataloader")():
        seen.append(batch_hash(batch))
        if len(seen) == 2:
            INTERRUPTIONS[name](predictor(data), data)
    assert seen == expected
    assert not loader_threads()


def test_a_fit_goes_on_and_resumes_after_a_callback_has_run_another_trainer():
    class Tester(L.Callback):
        def on_train_batch_end(self, outer, module, *_):
            if outer.global_step == 2:
                trainer().test(module, outer.datamodule, verbose=False)
            if outer.global_step == 4:
                outer.save_checkpoint("saved.ckpt")

    def fit(*callbacks, **options):
        data, recorder = datamodule(homogeneous()), Recorder()
        trainer(callbacks=[recorder, *callbacks]).fit(predictor(data), data, **options)
        return recorder.batches

    assert fit(Tester()) == fit()
    assert fit(ckpt_path="saved.ckpt") == fit()[4:]
