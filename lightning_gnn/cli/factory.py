"""Objects from a configuration."""

import inspect
from pathlib import Path
from typing import Any

import lightning as L
import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_gnn.builder.demo import demo_graph
from lightning_gnn.cli.callbacks import CarryConfig, SaveLast
from lightning_gnn.cli.config import names_code
from lightning_gnn.cli.tasks import make_predictor, make_task
from lightning_gnn.datamodule import GraphDataModule
from lightning_gnn.errors import InputError, check_choice, check_int, check_keys
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Schema
from lightning_gnn.placement.placement import Placement
from lightning_gnn.sampling.neighbor import LaborSampler, NeighborSampler
from lightning_gnn.training.base import Predictor
from lightning_gnn.training.speed import SpeedMonitor

_SAMPLERS: dict[str, Any] = {"neighbor": NeighborSampler, "labor": LaborSampler}


def data_options(config: dict[str, Any]) -> dict[str, Any]:
    """The `data` group, with its objects made."""
    data = dict(config["data"])
    for key in ("source", "partitioner", "splitter"):
        try:
            data[key] = (
                instantiate(data[key], _convert_="all") if names_code(data[key]) else data[key]
            )
        except InstantiationException as error:
            raise InputError(f"data.{key}: {error}") from None
    if data["spread"] is True and config["trainer"].get("num_nodes", 1) != 1:
        data["spread"] = config["trainer"]["num_nodes"]
    return data


def make_datamodule(config: dict[str, Any], **options: Any) -> GraphDataModule:
    data, settings = data_options(config), dict(config["sampler"])
    if data["spread"] is True:
        data["spread"] = 1  # the Trainer has one machine
    check_choice("sampler.name", name := settings.pop("name", None), _SAMPLERS)
    make = _SAMPLERS[name]
    check_keys(f"sampler={name}", settings, [*inspect.signature(make).parameters, "eval_fanouts"])
    fanouts, evaluation = settings.pop("fanouts", None), settings.pop("eval_fanouts", None)
    placement = data.pop("placement", {})
    check_keys("data.placement", placement, inspect.signature(Placement).parameters)
    return GraphDataModule(
        demo_graph() if (source := data.pop("source")) is None else source,
        make_task(config["task"]),
        make(fanouts, **settings),
        eval_sampler=make(fanouts if evaluation is None else evaluation, **settings),
        seed=config["seed"],
        placement=Placement(**placement),
        **(data | options),
    )


def make_model(
    config: dict[str, Any], data: GraphDataModule, schema: Schema | None = None, target: Any = None
) -> Predictor:
    """By default for the data's own schema and targets."""
    torch.manual_seed(config["seed"] % 2**64)
    options = dict(config["model"])
    hops = data.sampler.num_hops
    if options.pop("num_layers") not in (None, hops):
        raise InputError(
            f"model.num_layers is {config['model']['num_layers']!r}, but sampler.fanouts has {hops}"
            f" fan-out(s): {config['sampler']['fanouts']}. Give one for each layer."
        )
    return make_predictor(
        config["task"],
        schema or data.schema,
        target or data.task.targets(data.graph),
        num_layers=hops,
        **options,
    )


def make_trainer(config: dict[str, Any], callbacks: list[Callback]) -> L.Trainer:
    _check_trainer(config["trainer"])
    try:
        arguments = instantiate(config["trainer"], _convert_="all")
        extra = arguments.pop("callbacks", None) or []
        extra = list(extra.values()) if isinstance(extra, dict) else extra
        arguments.setdefault("default_root_dir", config["output_dir"])
        arguments.setdefault("logger", CSVLogger(config["output_dir"], name="logs"))
        return L.Trainer(**arguments, callbacks=[*callbacks, *extra])
    except (InstantiationException, TypeError, ValueError) as error:
        raise InputError(f"trainer: {error}") from None


def _check_trainer(arguments: dict[str, Any]) -> None:
    """The Trainer takes some values of the wrong type, and fails on them much later."""
    parameters = inspect.signature(L.Trainer).parameters
    check_keys("trainer", arguments, parameters)
    for key, value in arguments.items():
        kinds = str(parameters[key].annotation)
        if isinstance(value, str) and "str" not in kinds and "Literal" not in kinds:
            raise InputError(f"trainer.{key} cannot be text such as {value!r}. It takes {kinds}.")
    check_int("trainer.accumulate_grad_batches", arguments.get("accumulate_grad_batches", 1), 1)
    if isinstance(arguments.get("max_time"), int | float):
        raise InputError(f"trainer.max_time must be like 00:01:30:00, not {arguments['max_time']}.")


def fit_callbacks(config: dict[str, Any], graph: Graph, validates: bool) -> list[Callback]:
    """Checkpoints, the log of speed, and early stopping if it was asked for."""
    monitor, folder = str(config["monitor"]), Path(config["output_dir"], "checkpoints")
    mode = "min" if monitor.rpartition("/")[2] in ("loss", "mae", "rmse") else "max"
    callbacks: list[Callback] = [CarryConfig(config, graph), SpeedMonitor()]
    if config["patience"] is not None:
        if not validates:
            raise InputError("patience needs validation, and there is none. Set patience=null.")
        patience = check_int("patience", config["patience"], 1)
        callbacks.append(EarlyStopping(monitor, patience=patience, mode=mode))
    if config["trainer"].get("enable_checkpointing") is False:
        return callbacks
    every = config["checkpoint_every"]
    every = None if every is None else check_int("checkpoint_every", every, 1)
    best = monitor if validates else None
    return [
        *callbacks,
        ModelCheckpoint(folder, "best", best, mode=mode, enable_version_counter=False),
        SaveLast(folder / "last.ckpt", every),
    ]
