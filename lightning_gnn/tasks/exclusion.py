"""The edges that would give a target edge away: itself, its reverse and parallel copies."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_gnn.errors import InputError, check_choice
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.reverses import reverse_relations
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import as_integers, check_range
from lightning_gnn.kernels.cpu.bits import BitSet, chunks
from lightning_gnn.sampling.message_graph import Positions
from lightning_gnn.tasks.splitting import for_targets
from lightning_gnn.tasks.task import require_times

MODES = ("pair", "edge", "none")
Ends = tuple[np.ndarray, ...]  # sources, destinations, and times if they count
Found = Iterator[tuple[Relation, np.ndarray]]


def check_hide(hide: Any) -> Any:
    if hide is None or isinstance(hide, str | int | float):
        check_choice("hide", hide, MODES)
    return hide


class EdgeExcluder:
    """A task's `hide` option on one graph."""

    def __init__(
        self, graph: Graph, targets: Sequence[Relation], hide: Any, temporal: bool = False
    ) -> None:
        self._graph, self._temporal = graph, temporal
        self._mode = hide if isinstance(hide, str) else "pair"
        self._reverses = {relation: reverse_relations(graph, relation) for relation in targets}
        self._named: dict[Relation, list[Relation]] = {}
        self._maps: dict[Relation, tuple[Relation, np.ndarray]] = {}
        if not isinstance(hide, str):
            given = for_targets("hide", hide, targets, graph.schema.relation)
            for relation, value in given.items():
                self._add(relation, value)
        for target in targets if temporal else ():
            for relation in (target, *self._reverses[target], *self._named.get(target, ())):
                require_times(f"the edges of {relation}", graph.edge_stores[relation].time)

    def hide(self, targets: Positions) -> Positions:
        """What a training step hides of these target edges."""
        return _merge(found for item in targets.items() for found in self._hide(*item))

    def hide_pairs(self, relation: Relation, src: np.ndarray, dst: np.ndarray) -> Positions:
        """The same for pairs that need not be edges."""
        return _merge(self._by_pair(relation, (src, dst), self._reverses[relation]))

    def ends(self, relation: Relation, positions: np.ndarray) -> Ends:
        """Of edges, for `hold_out`."""
        store = self._graph.edge_stores[relation]
        times = store.times if self._temporal else None
        return store.ends(positions) + (() if times is None else (times[positions],))

    def hold_out(
        self, relation: Relation, ends: Iterable[Ends], own: bool = True
    ) -> dict[Relation, BitSet]:
        """Every edge that joins these pairs, whatever `hide` is; in `relation` itself if `own`.

        In temporal sampling, only those of the same time: an earlier edge is a different event.
        """
        reverses = self._reverses[relation] + self._named.get(relation, [])
        held: dict[Relation, BitSet] = {}
        for part in ends if own or reverses else ():
            for other, positions in self._by_pair(relation, part, reverses, own):
                unite(held, {other: BitSet.of([positions], self._graph.num_edges(other))})
        return held

    def _hide(self, relation: Relation, positions: np.ndarray) -> Found:
        store = self._graph.edge_stores[relation]
        if relation in self._maps:
            other, reverse_ids = self._maps[relation]
            ids = reverse_ids[store.ids_at(positions)]
            yield other, self._graph.edge_stores[other].positions_of(ids[ids >= 0])
            yield relation, positions
        elif self._mode == "edge":
            yield relation, positions
        elif self._mode == "pair":
            reverses = self._named.get(relation, self._reverses[relation])
            yield from self._by_pair(relation, store.ends(positions), reverses)

    def _by_pair(
        self,
        relation: Relation,
        ends: Ends,
        reverses: list[Relation],
        own: bool = True,
    ) -> Found:
        src, dst, *times = ends
        if relation[0] == relation[2]:
            src, dst = np.concatenate([src, dst]), np.concatenate([dst, src])
        for other in dict.fromkeys([relation] * own + reverses):
            store, pairs = self._graph.edge_stores[other], (src, dst)
            pairs = pairs if other == relation else (dst, src)
            positions, counts = store.find(*pairs)
            if times and store.times is not None:
                when = np.repeat(np.resize(times[0], len(src)), counts)
                positions = positions[store.times[positions] == when]
            yield other, positions

    def _add(self, relation: Relation, value: Any) -> None:
        """`value` is a relation, reverse ids, or both."""
        listed = isinstance(value, list | tuple) and len(value) > 0
        if isinstance(value, str) or (listed and all(isinstance(part, str) for part in value)):
            other, ids = self._opposite(relation, value), None
        elif listed and len(value) == 2 and isinstance(value[0], str | tuple):
            other, ids = self._opposite(relation, value[0]), value[1]
        else:
            others = self._reverses[relation] or [relation] * (relation[0] == relation[2])
            if len(others) != 1:
                raise InputError(
                    f"hide: say which relation the reverse ids of {relation} are in, as "
                    f"`hide={{{relation[1]!r}: (RELATION, ids)}}`."
                )
            other, ids = others[0], value
        self._named[relation] = [other]
        if ids is not None:
            self._maps[relation] = other, _check_map(self._graph, relation, other, ids)

    def _opposite(self, relation: Relation, name: Any) -> Relation:
        other, store = self._graph.schema.relation(name), self._graph.edge_stores[relation]
        if other[::2] != relation[::-2]:
            raise InputError(
                f"hide: {other} cannot be the reverse of {relation}. Name a relation from "
                f"{relation[2]!r} to {relation[0]!r}."
            )
        theirs, size = self._graph.edge_stores[other], len(store.indices)
        ends = (store.ends(positions) for positions in chunks(size))
        if size and not any(len(theirs.find(b, a)[0]) for a, b in ends):
            raise InputError(f"hide: no edge of {other} is the reverse of an edge of {relation}.")
        return other


def unite(sets: dict[Relation, BitSet], more: Mapping[Relation, BitSet]) -> None:
    for relation, edges in more.items():
        sets[relation] = sets[relation] | edges if relation in sets else edges


def _check_map(graph: Graph, relation: Relation, other: Relation, given: Any) -> np.ndarray:
    place = f"hide: the reverse ids of {relation}"
    reverse_ids, count = as_integers(place, given).astype(np.int64), graph.num_edges(relation)
    if reverse_ids.shape != (count,):
        raise InputError(
            f"{place} have the shape {reverse_ids.shape}. Give one for each of its {count:,} "
            "edges, with -1 where there is none."
        )
    for ids in chunks(count):
        ids = ids[reverse_ids[ids] != -1]
        check_range(place, theirs := reverse_ids[ids], graph.num_edges(other))
        (a, b), (c, d) = graph.find_edges(ids, relation), graph.find_edges(theirs, other)
        wrong = ((a != d) | (b != c)).numpy()
        if other == relation:
            wrong |= reverse_ids[theirs] != ids
        for i in np.flatnonzero(wrong)[:1]:
            raise InputError(
                f"{place} do not pair up: edge {ids[i]} ({a[i]} to {b[i]}) maps to edge "
                f"{theirs[i]} of {other[1]!r} ({c[i]} to {d[i]}). Each must map to an edge in the "
                "opposite direction, and within one relation that edge must map back."
            )
    return reverse_ids


def _merge(found: Iterable[tuple[Relation, np.ndarray]]) -> Positions:
    parts = defaultdict(list)
    for relation, positions in found:
        parts[relation].append(positions)
    return {relation: np.concatenate(each) for relation, each in parts.items()}
