"""The `bench` command: where a training step's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_info

from lightning_gnn.cli import factory, plots
from lightning_gnn.cli.config import Config
from lightning_gnn.cli.own_parts import TARGET
from lightning_gnn.cli.precompute_advice import precompute_advice
from lightning_gnn.cli.preparing import prepare
from lightning_gnn.distributed.world import World
from lightning_gnn.errors import InputError, check_int
from lightning_gnn.timing import Span, recording, stage

_WARMUP = 3
_SHORT_EPOCH = 5
_BARE = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
_BARE |= {"enable_checkpointing": False}


@dataclass(frozen=True)
class Timing:
    spans: list[Span]
    step: float  # seconds
    stages: dict[str, float]  # seconds a step; "model" is without "exchange"
    seeds: float  # a step, over all ranks
    rows: float  # a step, on this rank
    placement: str
    epoch: int  # its steps
    precompute: str | None  # the advice to use it, where it pays


class _Watch(L.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.sizes: list[tuple[int, int]] = []
        self.precompute: str | None = None
        self._stage = ExitStack()

    def on_train_batch_start(self, *_: Any) -> None:
        self._stage.enter_context(stage("model"))

    def on_train_batch_end(self, trainer: L.Trainer, model: Any, *args: Any) -> None:
        if model.device.type == "cuda":
            torch.cuda.current_stream(model.device).synchronize()
        self._stage.close()
        self.ends.append(time.perf_counter())
        rows = sum(len(nodes.ids) for nodes in args[1].sources.values())
        self.sizes.append((args[1].global_batch_size, rows))
        if len(self.ends) == 1:  # in the warm-up, which is not timed
            data = trainer.datamodule  # type: ignore[attr-defined]
            self.precompute = precompute_advice(data, model, args[1])


def bench(config: Config) -> None:
    steps = check_int("steps", config.values["steps"], 1)
    picture = config.values["plot"]
    if picture:
        plots.check(picture)
    probe = factory.make_trainer(config.values, [])
    asked = str(config.values["trainer"].get("strategy"))
    if "spawn" in asked or "fork" in asked:
        raise InputError(f"bench starts its own ranks. Leave out trainer.strategy={asked}.")
    strategies = _strategies(config) if probe.world_size > 1 else ["auto"]
    runs = {name: _measure(config, name, steps) for name in strategies}
    best = min(runs, key=lambda name: runs[name].step)
    best = World.current().broadcast(best)
    alone = _measure(config, best, steps, overlap=False)
    if World.current().rank:
        return
    print("\n".join([*_report(runs, best, alone), "", *_advice(config.values, runs, best, alone)]))
    if picture:
        plots.timeline(runs[best].spans, picture)
        print(f"The timeline is in {picture}")


def _strategies(config: Config) -> list[str]:
    """Those that several ranks can compare."""
    _, data, _ = prepare(config, "fit")
    if data.graph.needs_all_ranks:
        return ["ddp_cooperative"]
    problem = data.cooperation_problem()
    if problem:
        rank_zero_info(f"Timing only plain DDP: cooperative mode does not support {problem}.")
        return ["ddp"]
    # Only its author knows whether a module of the user's can cooperate.
    if TARGET in config.values["model"] and config.values["trainer"].get("strategy") == "ddp":
        return ["ddp"]
    return ["ddp", "ddp_cooperative"]


def _measure(config: Config, strategy: str, steps: int, **loading: Any) -> Timing:
    values, data, model = prepare(config, "fit", **loading)
    limits = {"max_steps": _WARMUP + steps, "max_epochs": -1, "limit_val_batches": 0}
    values = values | {"trainer": values["trainer"] | _BARE | limits | {"strategy": strategy}}
    watch = _Watch()
    trainer = factory.make_trainer(values, [watch])
    with recording() as spans:
        trainer.fit(model, data)
    if len(watch.ends) <= _WARMUP:
        raise InputError("Training stopped during the warm-up. Leave out the trainer's limits.")
    start, stop = watch.ends[_WARMUP - 1], watch.ends[-1]
    count = len(watch.ends) - _WARMUP
    spans = [span for span in spans if start <= span.start < stop]
    stages: dict[str, float] = defaultdict(float)
    for span in spans:
        stages[span.stage] += (span.stop - span.start) / count
    stages["model"] -= stages["exchange"]
    seeds, rows = (sum(each) / count for each in zip(*watch.sizes[_WARMUP:]))
    step = (stop - start) / count
    epoch = int(trainer.num_training_batches)
    stages["other"] = max(step - stages["wait"] - stages["model"] - stages["exchange"], 0)
    return Timing(spans, step, stages, seeds, rows, data.placement_summary, epoch, watch.precompute)


def _report(runs: dict[str, Timing], best: str, alone: Timing) -> Iterator[str]:
    yield f"\n{runs[best].placement}. Milliseconds a step on rank 0, one stage after another:"
    for name in ("sample", "fetch", "exchange", "model", "other"):
        seconds = alone.stages[name]
        if seconds:
            yield f"  {name:10}{1e3 * seconds:10.1f}{seconds / alone.step:7.0%}"
    yield "\nWith loading overlapped, as in `fit`:"
    yield f"  {'':17}{'ms a step':>10}{'seeds/s':>11}{'waiting':>9}{'input rows':>12}"
    for name, run in runs.items():
        label = "one process" if name == "auto" else name
        waiting = run.stages["wait"] / run.step
        speed = f"{1e3 * run.step:10.1f}{run.seeds / run.step:11,.0f}"
        yield f"  {label:17}{speed}{waiting:9.0%}{run.rows:12,.0f}"


def _advice(values: Any, runs: dict[str, Timing], best: str, alone: Timing) -> Iterator[str]:
    run, stages = runs[best], alone.stages
    has_fanouts = "fanouts" in values["sampler"]
    fewer = "smaller sampler.fanouts" if has_fanouts else "a smaller sample for each seed"
    if values["sampler"].get("name") == "neighbor":
        fewer += ", or sampler=labor"
    if run.epoch < _SHORT_EPOCH:
        yield f"An epoch has only {run.epoch} step(s), and loading cannot overlap its first. Try:"
        yield "- a smaller data.batch_size, or nothing: so few seeds need no tuning"
    elif run.stages["wait"] < 0.1 * run.step:
        yield "The loader keeps up, so the model sets the pace. Try:"
        yield f"- {fewer}, for fewer rows in each layer"
        yield "- trainer.precision=bf16-mixed, or a smaller model.hidden_size"
    elif stages["sample"] > stages["fetch"]:
        yield "The model waits for sampling. Try:"
        depth = 2 * max(values["data"]["prefetch"], 1)
        yield f"- data.prefetch={depth}, for more loader threads, if cores are idle"
        yield "- smaller sampler.fanouts, and none of -1" if has_fanouts else f"- {fewer}"
    else:
        yield "The model waits for features. Try:"
        yield f"- {fewer}, to read fewer rows"
        yield "- `dtype: float16` or `int8` in the spec, for smaller ones"
        yield "- a cache: data.placement.cache_bytes on a GPU, or cpu_cache_bytes over a disk"
    if run.precompute and run.epoch >= _SHORT_EPOCH:
        yield run.precompute
    if run.step < 0.02 and run.epoch >= 4 * _SHORT_EPOCH:
        size = 4 * values["data"]["batch_size"]
        yield f"- data.batch_size={size}: steps this short are mostly overhead"
    if len(runs) > 1:
        lead = max(each.step for each in runs.values()) / run.step
        yield f"Use trainer.strategy={best}: it is {lead:.2f} times as fast here."
    elif best == "auto":
        yield "To compare plain and cooperative DDP, add trainer.devices=2 or more."
