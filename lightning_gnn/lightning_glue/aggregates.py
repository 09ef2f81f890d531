"""Learning from a Trainer's model which precomputed aggregates it will read."""

from lightning_gnn.graph.aggregates import AggregateKey
from lightning_gnn.graph.schema import Schema
from lightning_gnn.lightning_glue.trainer_view import TrainerView
from lightning_gnn.sampling.precompute_rules import is_precomputed, last_relations
from lightning_gnn.sampling.sampler import Sampler


def aggregates_of_run(
    view: TrainerView, schema: Schema, sampler: Sampler, eval_sampler: Sampler
) -> set[AggregateKey]:
    """Those that its `GNN`s declare. One that cannot use them raises."""
    if not view.running:
        return set()
    uses = [(eval_sampler, False)]
    if view.steps_done is not None:
        uses.append((sampler, True))
    keys: set[AggregateKey] = set()
    for each, training in uses:
        if not is_precomputed(each):
            continue
        for module in view.running.lightning_module.modules():
            declare = getattr(module, "aggregates_read", None)
            if declare:
                keys.update(declare(last_relations(each, schema), training))
    return keys
