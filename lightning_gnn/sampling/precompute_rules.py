"""Where a precomputed outermost hop would leak or be wrong, and is refused."""

from collections.abc import Mapping, Sized
from typing import Any, NoReturn

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation, Schema
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.sampling.sampler import Sampler

SKIP_OR_SAMPLE = "Give that relation a last fan-out of 0, or leave out precompute."


def is_precomputed(sampler: Sampler) -> bool:
    return sampler.num_sampled_hops < sampler.num_hops


def last_relations(sampler: Sampler, schema: Schema) -> list[Relation]:
    """Those that the outermost hop of a sampler with fan-outs does not skip."""
    skipped = sampler.skipped_relations(schema)[-1]
    return [relation for relation in schema.relations if relation not in skipped]


def check_settings(sampler: Sampler) -> None:
    if not sampler.num_hops:
        raise InputError(
            "precompute=True replaces the last fan-out, and fanouts=[] has none. Give one for "
            "each layer, or leave out precompute."
        )
    if sampler.temporal:
        raise InputError(
            f"precompute=True aggregates all of a node's edges, so with temporal="
            f"{sampler.temporal!r} it would show the future. Leave out precompute."
        )
    for method in (sampler.sample, sampler.sample_relations, sampler.sample_hop):
        if not method.__module__.startswith(f"{__package__}."):
            raise InputError(
                f"precompute=True aggregates all of a node's edges, so {method.__qualname__} "
                "would not choose those of the outermost hop. Leave out precompute."
            )


def check_graph(sampler: Sampler, graph: Graph) -> None:
    if graph.needs_all_ranks:
        raise InputError(
            "precompute=True needs all of the features on each machine, and this dataset is "
            "spread. Leave out precompute, or build it without `spread`."
        )
    if not sampler.weighted:
        return
    for relation in last_relations(sampler, graph.schema):
        weights = graph.flow.edge_stores[relation].weights
        if weights is not None and len(weights) and weights.min() == 0:
            raise InputError(
                f"precompute=True aggregates all edges of {relation}, but weighted=True never "
                f"draws those of weight 0. {SKIP_OR_SAMPLE}"
            )


def check_messages(messages: MessageGraph | None, schema: Schema) -> None:
    for relation in schema.edges:
        if messages is not None and len(messages.kept(relation)):
            _refuse_leak("holds out", relation)


def check_hidden(hidden: Mapping[Any, Sized]) -> None:
    for relation, positions in hidden.items():
        if len(positions):
            _refuse_leak("hides", relation)


def _refuse_leak(verb: str, relation: Relation) -> NoReturn:
    raise InputError(
        f"precompute=True uses all of the graph's edges, and the task {verb} some of {relation}, "
        "which would leak through the aggregates or the degrees. Leave out precompute."
    )
