"""The `task` group: a task, and the ready module that goes with it."""

from typing import Any, NamedTuple

from lightning_gnn.errors import check_choice, check_keys
from lightning_gnn.graph.schema import Schema
from lightning_gnn.tasks.anchor import AnchorTask
from lightning_gnn.tasks.edge import EdgeTask
from lightning_gnn.tasks.graph import GraphTask
from lightning_gnn.tasks.link import LinkTask
from lightning_gnn.tasks.negatives import GivenNegatives, NegativeSampler, RandomNegatives
from lightning_gnn.tasks.node import NodeTask
from lightning_gnn.tasks.task import Task
from lightning_gnn.training.anchor import AnchorPredictor
from lightning_gnn.training.base import Predictor
from lightning_gnn.training.labelled import EdgePredictor, GraphPredictor, NodePredictor
from lightning_gnn.training.link import LinkPredictor


class _Kind(NamedTuple):
    task: Any
    task_keys: str
    module: Any
    module_keys: str = ""


_EDGES = "target hide hold_out val_edges_at_test"
_NEGATIVES = "negatives negatives_by shared_negatives eval_negatives eval_negatives_by"
_ANCHORS = "max_positives max_hard_negatives random_negatives in_batch_negatives"
_KINDS = {
    "node": _Kind(NodeTask, "target inductive", NodePredictor),
    "edge": _Kind(EdgeTask, _EDGES, EdgePredictor, "known_labels"),
    "link": _Kind(LinkTask, f"{_EDGES} {_NEGATIVES}", LinkPredictor, "scorer ks"),
    "anchor": _Kind(
        AnchorTask,
        f"target fraction {_ANCHORS} remove_accidental_hits",
        AnchorPredictor,
        "temperature ks",
    ),
    "graph": _Kind(GraphTask, "", GraphPredictor, "pooling"),
}


def make_task(config: dict[str, Any]) -> Task:
    check_choice("task.name", name := config.get("name"), _KINDS)
    kind = _KINDS[str(name)]
    keys = [*kind.task_keys.split(), "split", "fold"]
    check_keys(f"task={name}", config, ["name", *keys, *kind.module_keys.split()])
    options = {key: config[key] for key in keys if key in config}
    if name == "link":
        options["negatives"] = _negatives(options, "", 1, options.pop("shared_negatives", False))
        options["eval_negatives"] = _negatives(options, "eval_", None, False)
    return kind.task(**options)


def make_predictor(
    config: dict[str, Any], schema: Schema, target: Any, **options: Any
) -> Predictor:
    kind = _KINDS[config["name"]]
    options |= {key: config[key] for key in kind.module_keys.split() if key in config}
    if "target" in kind.task_keys:
        options["target"] = target
    return kind.module(schema, **options)


def _negatives(
    options: dict[str, Any], prefix: str, default: Any, shared: bool
) -> NegativeSampler | None:
    by, count = (
        options.pop(f"{prefix}negatives_by", "uniform"),
        options.get(f"{prefix}negatives", default),
    )
    check_choice(f"task.{prefix}negatives_by", by, ("uniform", "degree", "pairs", "given"))
    if by == "given":
        check_choice("task.shared_negatives, with given ones", shared, (False,))
        return GivenNegatives()
    if count is None and default is None:
        return None if by == "uniform" else RandomNegatives(20, by=by)
    return RandomNegatives(count, by=by, shared=shared)
