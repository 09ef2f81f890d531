"""`_target_` for the model, the task, the sampler and transforms."""

import json
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from lightning_gnn.cli.config import compose_config
from lightning_gnn.cli.main import main
from tests.helpers import shop_spec
from tests.processes import run

QUIET = ["trainer.enable_progress_bar=false", "trainer.accelerator=cpu"]
FIT = ["fit", "data.source=graph.yaml", "data.root=root", "trainer.max_epochs=2", *QUIET]
NAMES = [
    "+model._target_=mine.Net",
    "+task._target_=mine.Scaled",
    "+sampler._target_=mine.Walks",
    "+data.before_fetch._target_=mine.mark",
    "data.after_fetch=[{_target_:mine.Double}]",
]
KEYS = ["+model.width=6", "+task.scale=3", "+sampler.walks=4", "+data.before_fetch.value=21"]
BEST = "ckpt_path=run/checkpoints/best.ckpt"


@pytest.fixture(autouse=True)
def _own_file(tmp_path, monkeypatch):
    shop_spec(tmp_path)
    shutil.copy(Path(__file__).with_name("mine.py"), tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    sys.modules.pop("mine", None)


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def refusal(*line):
    with pytest.raises(SystemExit) as caught:
        main([*line, *QUIET])
    return str(caught.value)


def test_own_parts_go_through_every_command(capsys):
    main([*FIT, *NAMES, *KEYS, "output_dir=run"])
    # From here on, the classes are named again and their keys come from the checkpoint.
    main(["test", BEST, *NAMES, "output_dir=test", *QUIET])
    assert metrics("test")["test/loss"] == metrics("run")["test/loss"]

    main(["predict", BEST, *NAMES, "output_dir=run", *QUIET])
    rows = pq.read_table("run/predictions").to_pydict()
    assert list(rows) == ["id", "score", "weight", "mark"] and len(rows["id"]) == 10
    assert set(rows["weight"]) == {3, 6} and set(rows["mark"]) == {42}

    main(["embed", BEST, *NAMES, "output_dir=run", *QUIET])
    assert pq.read_table("run/embeddings/n").num_rows == 40

    main(["fit", "ckpt_path=run/checkpoints/last.ckpt", *NAMES, "trainer.max_epochs=4", *QUIET])
    assert "restores the optimiser" not in capsys.readouterr().err
    main([*FIT, *NAMES, *KEYS, "trainer.max_epochs=4", "output_dir=whole"])
    last = (torch.load(f"{name}/checkpoints/last.ckpt")["state_dict"] for name in ("run", "whole"))
    torch.testing.assert_close(*last)

    main(["fit", BEST, *NAMES, "+model.lr=1", "output_dir=again", *QUIET])
    assert "restores the optimiser" in capsys.readouterr().err

    main(["bench", "data.source=graph.yaml", "steps=2", *NAMES, *QUIET])
    assert "seeds/s" in capsys.readouterr().out


@pytest.mark.slow
def test_two_ranks_equal_one_process():
    main([*FIT, *NAMES, *KEYS, "data.batch_size=6", "output_dir=alone"])
    command = [sys.executable, "-m", "lightning_gnn"]
    two = [*NAMES, "trainer.devices=2", "output_dir=run"]
    run(*command, *FIT, *KEYS, *two, "data.batch_size=3", fork=True)
    assert metrics("run") == pytest.approx(metrics("alone"), abs=1e-5)
    run(*command, "predict", BEST, *two, *QUIET, fork=True)
    assert len(list(Path("run/predictions").glob("*.parquet"))) == 2
    assert len(set(pq.read_table("run/predictions")["id"].to_pylist())) == 10


def test_a_checkpoint_imports_nothing_and_says_what_to_name():
    main([*FIT, *NAMES, *KEYS, "output_dir=run"])
    del sys.modules["mine"]
    Path("imported").unlink()
    for command in ("test", "predict", "embed", "fit"):
        message = refusal(command, BEST)
        assert all(name in message for name in NAMES) and "name it again" in message
    assert "mine.Net" not in refusal("test", BEST, NAMES[0])
    assert not Path("imported").exists() and "mine" not in sys.modules


@pytest.mark.parametrize(
    ("width", "message"),
    [
        ({"_target_": "builtins.int"}, "names code to run"),
        (({"_target_": "builtins.int"},), "names code to run"),
        ("${oc.create:'{_target_: builtins.int}'}", "interpolation"),
        ({"_trained_with_": "builtins.int; true"}, "+model.width._target_=MODULE.NAME"),
    ],
)
def test_an_edited_checkpoint_cannot_name_code(width, message):
    main([*FIT, NAMES[0], "trainer.max_epochs=1", "output_dir=run"])
    checkpoint = torch.load("run/checkpoints/best.ckpt")
    checkpoint["lightning_gnn_config"]["model"]["width"] = width
    torch.save(checkpoint, "edited.ckpt")
    assert message in refusal("test", "ckpt_path=edited.ckpt", NAMES[0])


def test_a_class_gets_only_the_keys_that_the_user_gave():
    def section(name, *overrides):
        return compose_config(overrides, "groups").values[name]

    Path("groups/experiment").mkdir(parents=True)
    Path("groups/model").mkdir()
    Path("groups/model/net.yaml").write_text("_target_: mine.Net\nlr: 0.003\n")
    Path("groups/experiment/own.yaml").write_text(
        "# @package _global_\ndefaults: [cora]\nmodel: {_target_: mine.Net, heads: 4}\n"
    )
    net = {"_target_": "mine.Net"}
    assert section("model", NAMES[0], "experiment=cora", "task=anchor") == net
    given = ["+model.hidden_size=128", "model.width=3"]
    assert section("model", NAMES[0], *given) == {**net, "hidden_size": 128, "width": 3}
    assert section("model", "model=net") == {**net, "lr": 0.003}
    assert section("model", "experiment=own") == {**net, "heads": 4}
    Path("groups/experiment/bare.yaml").write_text("model: {lr: 1}")
    assert "@package _global_" in refusal("fit", "--config-dir=groups", "experiment=bare")
    assert section("task", "task=graph", NAMES[1]) == {"_target_": "mine.Scaled"}
    assert section("sampler", "experiment=acm", NAMES[2]) == {"_target_": "mine.Walks"}
    assert "fanouts" not in section("sampler", "experiment=cora", "sampler=ppr")
    assert "eval_fanouts" not in section("sampler", "experiment=cora", "sampler=shadow")


def test_the_ready_module_takes_a_users_task_sampler_and_layer():
    names = [*NAMES[1:], "+model.layer._target_=torch_geometric.nn.SAGEConv"]
    main([*FIT, *names, "+model.layer.project=true", "model.num_layers=3", "output_dir=run"])
    assert "test/auroc" in metrics("run")
    assert names[-1] in refusal("predict", BEST, *names[:-1])
    main(["predict", BEST, *names, "output_dir=run", *QUIET])
    assert "score_dear" in pq.read_table("run/predictions").column_names


def test_a_module_without_evaluation_steps_still_trains():
    bare = "+model._target_=mine.Bare"
    main([*FIT, bare, "output_dir=run"])
    assert metrics("run") == {}
    assert "no `test_step`" in refusal("test", BEST, bare)
    assert "layerwise" in refusal("embed", BEST, bare)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+model._target_=yours.Net", "No module named 'yours'"),
        ("+model._target_=mine.Nett", "has no attribute 'Nett'"),
        ("+model._target_=mine.py", "write mine.Net"),
        ("+model._target_=lightning_gnn.nn.GNN", "no LightningModule"),
        ("+sampler._target_=mine.Walks +sampler.length=3", "unexpected keyword argument 'length'"),
        ("+sampler._target_=mine.Scaled", "must be a Sampler"),
        ("+task._target_=tests.tasks.own.Differences", "No ready module"),
        ("data.before_fetch=mine.mark", "+data.before_fetch._target_="),
        ("+model._target_=mine.Net monitor=val/error", "monitor_mode"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    assert message in refusal(*FIT, *overrides.split())


def test_no_saved_setting_can_become_a_target():
    main([*FIT, "output_dir=run"])
    checkpoint = torch.load("run/checkpoints/best.ckpt")
    checkpoint["lightning_gnn_config"]["precision"] = "${oc.create:{_target_:mine.mark}}"
    torch.save(checkpoint, "edited.ckpt")
    assert "names code to run" in refusal("test", "ckpt_path=edited.ckpt")
    assert "mine" not in sys.modules


def test_parts_keep_their_trained_arguments_however_they_are_named_again(capsys):
    Path("conf/sampler").mkdir(parents=True)
    Path("conf/sampler/walks.yaml").write_text("{_target_: mine.Walks, walks: 2}")
    own = ["--config-dir=conf", "sampler=walks"]
    main([*FIT, *own, NAMES[1], NAMES[3], *KEYS[2:], NAMES[4], "output_dir=run"])
    assert NAMES[2] in refusal("test", BEST, "experiment=tolokers")
    as_list = "data.before_fetch=[{_target_:mine.mark}]"
    main(["predict", BEST, *own, NAMES[1], as_list, NAMES[4], "output_dir=run", *QUIET])
    assert set(pq.read_table("run/predictions")["mark"].to_pylist()) == {42}
    assert "sampler.walks is 2 here, but was 4 in training" in capsys.readouterr().err


def test_a_module_may_have_an_object_among_its_hyperparameters():
    names = ["+model._target_=mine.Saving", "+model.activation._target_=torch.nn.GELU"]
    main([*FIT, *names, "output_dir=run"])
    main(["test", BEST, *names, "output_dir=test", *QUIET])
    assert metrics("test")["test/loss"] == metrics("run")["test/loss"]
