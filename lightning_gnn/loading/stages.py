"""Users' transforms of a batch, and the placeholder by which they ask for features."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_gnn.errors import InputError, suggest
from lightning_gnn.features.column import Column, Locate
from lightning_gnn.features.fetcher import fetch
from lightning_gnn.features.store import Allocator
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import Store, as_ids
from lightning_gnn.loading.batch import Batch
from lightning_gnn.sampling.sampler import Sampler

Transform = Callable[[Batch], Batch | None]


@dataclass(frozen=True)
class Transforms:
    """The user's, before and after fetching."""

    before: tuple[Transform, ...]
    after: tuple[Transform, ...]

    def before_with(self, sampler: Sampler) -> tuple[Transform, ...]:
        """A sampler's own `finish` comes first."""
        own = type(sampler).finish is not Sampler.finish
        return (sampler.finish, *self.before) if own else self.before


class Fetch:
    """Stands for the rows of the feature `name` at `ids`, until the fetcher puts them in its place.

    Set it as an attribute of a batch before fetching, bare or inside dicts, lists and tuples.

    Args:
        name: The feature.
        ids: Ids in the graph, of any shape.
        node_type: Their type, which may be left out where there is only one.
        relation: In its place, if the ids are those of edges.

    Example:
        >>> def add_rows(batch):
        ...     batch.extra = lg.Fetch("x", torch.tensor([3, 1, 4]))
        >>> data = lg.GraphDataModule(graph, before_fetch=add_rows)
        >>> next(iter(data.train_dataloader())).extra.shape
        torch.Size([3, 8])
    """

    def __init__(
        self,
        name: str,
        ids: Any,
        node_type: str | None = None,
        *,
        relation: str | Relation | None = None,
    ) -> None:
        if node_type is not None and relation is not None:
            raise InputError("Fetch takes a node_type or a relation, not both.")
        self.name = name
        self.ids = ids
        self.node_type = node_type
        self.relation = relation

    def column(self, graph: Graph, float_dtype: torch.dtype | None) -> Column:
        store: Store
        if self.relation is None:
            store = graph.node_stores[graph.schema.node_type(self.node_type)]
        else:
            store = graph.edge_stores[graph.schema.relation(self.relation)]
        if self.name not in store.features:
            raise InputError(
                f"Fetch: no feature {self.name!r}. {suggest(self.name, store.features)}"
            )
        ids = as_ids(f"Fetch of {self.name!r}", self.ids, store.features.num_rows)
        return store.inputs(float_dtype).column(self.name).at(torch.from_numpy(ids))


def as_transforms(option: str, given: Any) -> tuple[Transform, ...]:
    transforms = (given,) if callable(given) else given
    if not isinstance(transforms, list | tuple) or not all(map(callable, transforms)):
        raise InputError(
            f"{option} must be a function of a batch, or a list of them, not {given!r}."
        )
    return tuple(transforms)


def apply_transforms(transforms: Iterable[Transform], batch: Batch, fetched: bool = False) -> Batch:
    for transform in transforms:
        result = transform(batch)
        if result is not None:
            batch = result
        if not isinstance(batch, Batch):
            raise InputError(
                f"{transform!r} gave {type(result).__name__}. Return the batch, or None."
            )
        if fetched and _placeholders(batch):
            raise InputError(
                f"{transform!r} set a Fetch after fetching. Give it as `before_fetch`."
            )
    return batch


def _placeholders(batch: Batch) -> list[Fetch]:
    found: list[Fetch] = []
    added = batch.added()
    if added:
        apply_to_collection(added, Fetch, found.append, allow_frozen=True)
    return found


def fetch_with_placeholders(
    batch: Batch,
    columns: list[Column],
    float_dtype: torch.dtype | None,
    locate: Locate,
    allocate: Allocator | None,
) -> None:
    """Read `columns`, and with them what the batch's `Fetch`es ask for."""
    wanted = {
        each: each.column(batch.graph, float_dtype).located(locate) for each in _placeholders(batch)
    }
    fetch([*columns, *wanted.values()], allocate)

    def rows(each: Fetch) -> torch.Tensor:
        found = wanted[each].read()
        return found.view(*torch.as_tensor(each.ids).shape, *found.shape[1:])

    if wanted:
        vars(batch).update(apply_to_collection(batch.added(), Fetch, rows, allow_frozen=True))
