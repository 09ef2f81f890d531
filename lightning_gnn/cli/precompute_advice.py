"""Whether `bench` should suggest a precomputed outermost hop."""

from torch import nn

from lightning_gnn.datamodule import GraphDataModule
from lightning_gnn.errors import InputError, size_text
from lightning_gnn.loading.batch import Batch
from lightning_gnn.sampling import precompute_rules as rules
from lightning_gnn.sampling.neighbor import LaborSampler, NeighborSampler
from lightning_gnn.training.base import Predictor

_LEAST_GAIN = 1.5  # in the numbers that a step reads


def precompute_advice(data: GraphDataModule, model: nn.Module, batch: Batch) -> str | None:
    """A line of advice, if the option would be accepted and this batch would read far less."""
    if not _would_be_accepted(data, model, batch):
        return None
    schema = data.schema
    widths = {name: schema.feature_size(name) or 1 for name in schema.nodes}
    relations = rules.last_relations(data.sampler, schema)
    counts = batch.blocks[0].dst_counts
    sampled = sum(len(nodes.ids) * widths[name] for name, nodes in batch.sources.items())
    own = sum(counts[name] * width for name, width in widths.items())
    precomputed = own + sum(counts[dst] * widths[src] for src, _, dst in relations)
    if not precomputed or sampled < _LEAST_GAIN * precomputed:
        return None
    size = sum(4 * schema.nodes[dst].count * widths[src] for src, _, dst in relations)
    return (
        f"- sampler.precompute=true, for an exact last hop that reads {precomputed / sampled:.0%} "
        f"of the feature values; it stores {size_text(size)} once"
    )


def _would_be_accepted(data: GraphDataModule, model: nn.Module, batch: Batch) -> bool:
    sampler = data.sampler
    if type(sampler) not in (NeighborSampler, LaborSampler) or rules.is_precomputed(sampler):
        return False
    # Only their author knows what a module or a transform of the user's does with the inputs.
    if not isinstance(model, Predictor) or data.transforms.before or data.transforms.after:
        return False
    try:
        rules.check_settings(sampler)
        rules.check_graph(sampler, data.graph)
        rules.check_messages(data.train_dataloader().plan.seeds.messages, data.schema)
        rules.check_hidden(batch.typed.hidden)
        model.gnn.aggregates_read(rules.last_relations(sampler, data.schema), training=True)
    except InputError:
        return False
    return True
