"""Samplers choose one hop's edges. `sampling.loop` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation, Schema
from lightning_gnn.graph.stores import EdgeStore
from lightning_gnn.kernels.cpu.draws import derive_key
from lightning_gnn.kernels.interface import Counted, Ids, Kernels, Screen

Position = tuple[int | str, ...]  # names a place in the run, and no rank
_OTHERS = "*"
_MAX_FANOUT = 2**31 - 1
_MAX_GPU_FANOUT = 1024  # the kernel keeps a node's choices in registers


@dataclass(frozen=True)
class Request:
    """One relation in one hop. A node's edges must depend on the position and its id alone."""

    position: Position
    hop: int
    relation: Relation
    store: EdgeStore
    screen: Screen
    frontier: Ids
    kernels: Kernels

    @property
    def key(self) -> np.uint64:
        return derive_key(*self.position, self.hop, *self.relation)


Draw = Callable[[Request], Counted]


class Sampler(ABC):
    """Settings only, so that one sampler can serve any graph. `repr` must show all of them."""

    @property
    @abstractmethod
    def num_hops(self) -> int: ...

    @abstractmethod
    def bind(self, graph: Graph) -> Draw:
        """Check the settings against a graph. The result is called from several threads."""

    @abstractmethod
    def gpu_problem(self) -> str | None:
        """Why these settings cannot be sampled on a GPU, or None."""


class NeighborSampler(Sampler):
    """Draws each node's in-neighbours uniformly.

    Args:
        fanouts: Neighbours per node at each hop, starting next to the seeds; -1 takes all. An
            entry may be a dict by relation (a name or a triple), with "*" for all others.
            An empty list gives batches with no blocks.
        replace: Draw with replacement, so that each node with a neighbour gets the full fan-out.
    """

    def __init__(
        self, fanouts: Iterable[int | Mapping[Any, int]], *, replace: bool = False
    ) -> None:
        if not isinstance(fanouts, Iterable) or isinstance(fanouts, str | Mapping):
            raise InputError(
                f"fanouts must be a list with one entry per hop, such as [15, 10], not {fanouts!r}."
            )
        check_choice("replace", replace, (True, False))
        self.fanouts = [_check_entry(hop, entry) for hop, entry in enumerate(fanouts)]
        self.replace = bool(replace)

    @property
    def num_hops(self) -> int:
        return len(self.fanouts)

    def bind(self, graph: Graph) -> Draw:
        fanouts = [_by_relation(i, entry, graph.schema) for i, entry in enumerate(self.fanouts)]

        def draw(ask: Request) -> Counted:
            store, fanout = ask.store, fanouts[ask.hop][ask.relation]
            return ask.kernels.sample_neighbors(
                store.indptr, store.indices, ask.frontier, fanout, self.replace, ask.key, ask.screen
            )

        return draw

    def gpu_problem(self) -> str | None:
        entries = [entry.values() if isinstance(entry, dict) else [entry] for entry in self.fanouts]
        largest = max((fanout for entry in entries for fanout in entry), default=0)
        if largest <= _MAX_GPU_FANOUT or self.replace:
            return None
        return f"The GPU samples fan-outs of -1 or up to {_MAX_GPU_FANOUT}, not {largest}"

    def __repr__(self) -> str:
        return f"NeighborSampler({self.fanouts}, replace={self.replace})"


def _check_entry(hop: int, entry: Any) -> int | dict[Any, int]:
    def check(option: str, fanout: Any) -> int:
        return min(check_int(option, fanout, -1), _MAX_FANOUT)

    if isinstance(entry, Mapping):
        return {
            key: check(f"fanouts[{hop}][{key!r}]", entry[key]) for key in sorted(entry, key=str)
        }
    return check(f"fanouts[{hop}]", entry)


def _by_relation(hop: int, entry: int | dict[Any, int], schema: Schema) -> dict[Relation, int]:
    if isinstance(entry, int):
        return dict.fromkeys(schema.edges, entry)
    fanouts = dict.fromkeys(schema.edges, entry[_OTHERS]) if _OTHERS in entry else {}
    fanouts |= {schema.relation(key): value for key, value in entry.items() if key != _OTHERS}
    if missing := [relation for relation in schema.edges if relation not in fanouts]:
        raise InputError(
            f"fanouts[{hop}] leaves out {len(missing)} relation(s), for example {missing[0]}. "
            f'Give each a fan-out (0 skips it), or add "{_OTHERS}" for all others.'
        )
    return fanouts
