"""The arrays of one node type or one relation."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import IdMap
from lightning_gnn.graph.lists import Lists
from lightning_gnn.kernels.cpu.pairs import destinations


@dataclass(kw_only=True)
class Store:
    """Contiguous CPU tensors with one row per id."""

    features: dict[str, Tensor] = field(default_factory=dict)
    splits: dict[str, Tensor] = field(default_factory=dict)  # int64 ids, by split
    label: Tensor | None = None
    time: Tensor | None = None


@dataclass(kw_only=True)
class NodeStore(Store):
    partitions: tuple[int, ...]  # partition p is the ids [partitions[p], partitions[p + 1])
    members: Lists | None = None  # the nodes of each small graph


@dataclass(kw_only=True)
class GraphStore(Store):
    """A collection's small graphs."""

    ids: IdMap


@dataclass(kw_only=True)
class EdgeStore(Store):
    """In-edges by destination (CSC), each node's sorted by source."""

    indptr: np.ndarray
    indices: np.ndarray
    out_degree: Tensor
    weight: Tensor | None = None
    ids: Tensor | None = None  # the edge id at each CSC position; None if they are equal
    rows: Tensor | None = None  # each edge's row in the user's table; None if it is the id
    label_edges: dict[str, Lists] = field(default_factory=dict)  # by source; never sampled

    def ends(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sources and destinations, as int64."""
        return self.indices[positions].astype(np.int64), destinations(self.indptr, positions)

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.ids is None else self.ids.numpy()[positions].astype(np.int64)

    def positions_of(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.ids is None else self._positions[ids]

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.argsort(self.ids_at(np.arange(len(self.indices))))


def as_integers(place: str, values: Any) -> np.ndarray:
    """Anything array-like as a NumPy array of integers, in their own width."""
    array = values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise InputError(
            f"{place} must be integers, not {array.dtype} such as {array.flat[0]}. "
            "Cast them, or map your own ids with `graph.internal_ids`."
        )
    return array


def as_ids(place: str, values: Any, count: int) -> np.ndarray:
    """`values` as a new flat int64 array, each checked to lie in [0, count)."""
    ids = as_integers(place, values).ravel()
    check_range(place, ids, count)
    return ids.astype(np.int64)


def split_ids(place: str, values: Any, count: int) -> Tensor:
    """Ids, given as such or as a boolean mask."""
    if not isinstance(values, Tensor):
        values = np.asarray(values)
    if values.dtype in (torch.bool, np.dtype(bool)):
        if tuple(values.shape) != (count,):
            raise InputError(f"{place}: the mask has shape {tuple(values.shape)}, not ({count},).")
        values = torch.as_tensor(values).nonzero()
    ids = as_ids(place, values, count)
    if len(ids) == count > 2 and ids.max() <= 1:
        raise InputError(f"{place} has a 0 or 1 for each id. Give such a mask as booleans.")
    return torch.from_numpy(ids)


def check_range(place: str, ids: np.ndarray, count: int) -> None:
    if ids.size and (ids.min() < 0 or ids.max() >= count):
        bad = ids[(ids < 0) | (ids >= count)]
        raise InputError(
            f"{place}: {len(bad):,} id(s) out of range, for example {bad[0]}. "
            f"Ids must be at least 0 and below {count:,}."
        )


def is_labelled(label: Tensor) -> Tensor:
    """One boolean for each row."""
    if not label.is_floating_point():
        return label >= 0
    missing = torch.isnan(label)
    return ~(missing.flatten(1).any(1) if label.dim() > 1 else missing)
