"""What the sampling loop needs of a set of kernels. Every set gives the same results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor


@dataclass
class Sized:
    """Something whose size a device may still be computing. `Kernels.resolve` fetches it."""

    size: int | Tensor

    def __len__(self) -> int:
        assert isinstance(self.size, int), "the size has not been resolved"
        return self.size


@dataclass
class Ids(Sized):
    """Distinct int64 node ids: the first `size` of `padded`."""

    padded: Tensor
    on_host: np.ndarray | None = None  # the same, where the host knows them without waiting

    @classmethod
    def of(cls, ids: Tensor, on_host: np.ndarray | None = None) -> "Ids":
        return cls(len(ids), ids, on_host)

    @property
    def exact(self) -> Tensor:
        return self.padded[: len(self)]


class EdgeMask(NamedTuple):
    """The edges of one relation that may be drawn. A draw is as if the others did not exist."""

    kept: np.ndarray = np.empty(0, np.int64)  # a BitSet's table of positions; empty: all of them
    hidden: np.ndarray = np.empty(0, np.int64)  # less these, as ascending ranks among the kept

    @property
    def allows_all(self) -> bool:
        return not len(self.kept) and not len(self.hidden)


NO_MASK = EdgeMask()


BY_EDGE, BY_SOURCE, BY_TIME = range(3)


class PriorityKeys(NamedTuple):
    """How edges get their keys: a variate for each edge or for each source, or their times."""

    by: int
    weights: np.ndarray  # float32, by position; empty for none
    key: np.uint64
    # By source: those whose 32-bit phase is below `moved` take `next_key`.
    next_key: np.uint64 = np.uint64(0)
    phase_key: np.uint64 = np.uint64(0)
    moved: int = 0


class Cutoffs(NamedTuple):
    """Frontier node i may draw only edges with a time below `limits[i]`."""

    limits: np.ndarray
    times: np.ndarray  # by position; empty for no cut-off
    of_sources: bool  # whether `times` is by source instead


class SampledEdges(NamedTuple):
    """The edges drawn for a frontier, grouped by destination."""

    indptr: Tensor  # int32 [frontier + 1]
    positions: Tensor  # [edges], into the graph's CSC
    neighbors: Tensor  # [edges], source ids in the graph
    degrees: Tensor  # int64 [frontier], of all edges that might have been drawn


@dataclass
class PendingSample(Sized):
    """A draw whose edges have been counted. Resolve it and its frontier, then `finish` it."""

    finish: Callable[[int], SampledEdges]


class Kernels(ABC):
    """Tensors are where these kernels run, and arrays are on the host."""

    @abstractmethod
    def sample_neighbors(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        frontier: Ids,
        fanout: int,
        replace: bool,
        key: np.uint64,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        """Draw `fanout` in-edges (-1: all) of each node, as a function of `key` and its id."""

    @abstractmethod
    def sample_by_priority(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        frontier: Ids,
        fanout: int,
        priorities: PriorityKeys,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        """Keep the `fanout` in-edges (-1: all) with the lowest keys, and none of weight 0."""

    @abstractmethod
    def compact(self, parts: Sequence[Tensor], num_nodes: int) -> tuple[Ids, list[Tensor]]:
        """The distinct ids by first appearance, and each part as int32 positions among them."""

    @abstractmethod
    def bucket(
        self, ids: Tensor, bounds: np.ndarray, rank: int, size: int
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        """Sort ids by their owners, as `bucket_by_owner` does."""

    @abstractmethod
    def take(self, source: Tensor, index: Tensor) -> Tensor:
        """`source[index]`."""

    @abstractmethod
    def resolve(self, items: Iterable[Sized]) -> None:
        """Make each size an integer, waiting for the device at most once."""

    @abstractmethod
    def from_host(self, array: np.ndarray) -> Tensor: ...

    @abstractmethod
    def to_host(self, tensor: Tensor) -> np.ndarray: ...
