"""Whether weights that were learned on one graph mean the same on another."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import nn

from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Schema


class SchemaBound(nn.Module, ABC):
    """A module that was made for a schema. The DataModule shows it the one in use, in `setup`."""

    @abstractmethod
    def bind(self, schema: Schema) -> None:
        """Adapt to `schema`, or raise if the weights cannot serve it."""

    def follows_ids(self, node_type: str) -> bool:
        """Whether this module's own parameters follow the nodes' original ids to another build."""
        return False


def check_compatible(old: Schema, new: Schema) -> None:
    """Raise unless every type, feature and label that the weights know is unchanged."""
    if old.direction != new.direction:
        raise _changed("the direction of sampling", old.direction, new.direction)
    pairs = [(name, node, new.nodes.get(name)) for name, node in old.nodes.items()]
    pairs += [(str(name), edge, new.edges.get(name)) for name, edge in old.edges.items()]
    if old.graphs and new.graphs:
        pairs.append(("small graphs", old.graphs, new.graphs))
    for name, was, now in pairs:
        if now is None:
            raise InputError(
                f"The model was made for a graph with {name}, which this dataset lacks."
            )
        # A graph without labels can still be predicted on.
        if was.label and now.label and was.label != now.label:
            raise _changed(f"the label of {name}", was.label, now.label)
        for key, feature in was.features.items():
            other = now.features.get(key)
            if other and feature.columns == other.columns and feature.recipes != other.recipes:
                raise InputError(
                    f"The feature {key!r} of {name} has other categories or statistics than the "
                    "model was trained with. Keep the spec's rules for it, and build with "
                    "`encode_like=CHECKPOINT`."
                )
            if not other or (feature.shape, feature.columns) != (other.shape, other.columns):
                raise _changed(f"the feature {key!r} of {name}", feature, other)


def check_rows_follow_ids(
    model: nn.Module, old: Schema, old_digests: Mapping[str, str], new: Schema
) -> None:
    """Raise if a parameter has a row for each node of a type whose numbering has changed."""
    for name, node in old.nodes.items():
        if old_digests[name] == new.id_maps[name].digest:
            continue
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear) or (
                isinstance(module, SchemaBound) and module.follows_ids(name)
            ):
                continue
            for key, weight in module.named_parameters(prefix=path, recurse=False):
                # One more row may be for padding.
                if weight.dim() > 1 and len(weight) - node.count in (0, 1):
                    raise InputError(
                        f"The parameter {key!r} has a row for each {name!r} node, and this build "
                        "numbers those nodes differently from the checkpoint's. Use the build that "
                        "it was trained on, or train with `lightning_gnn.nn.NodeEmbedding`, whose "
                        "rows follow the original ids."
                    )


def _changed(what: str, was: object, now: object) -> InputError:
    return InputError(
        f"The model does not fit this dataset. For {what}, it was made for {str(was)[:300]}, and "
        f"the dataset has {str(now)[:300]}. Use the dataset that it was trained on, or train anew."
    )
