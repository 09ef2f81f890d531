"""Where a link task's negatives come from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.csr import CSR
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.stores import EdgeStore, as_integers, check_range
from lightning_gnn.kernels.cpu.negatives import draw_negatives, pick_many, sides
from lightning_gnn.kernels.cpu.pairs import destinations, expand
from lightning_gnn.kernels.cpu.rng import GOLDEN, mix_all
from lightning_gnn.kernels.interface import NO_MASK
from lightning_gnn.tasks.edge import EdgeSeeds
from lightning_gnn.tasks.splitting import for_targets

_DEGREE_POWER = 0.75
# Validation and test draw from different halves of all pairs, so they share no negative.
_SIDES = {"val": 0, "test": 1}


@dataclass(frozen=True)
class Positives:
    """One rank's positives of one relation, for a negative sampler."""

    graph: Graph
    relation: Relation
    split: str
    src: Tensor  # int64 ids in the graph
    dst: Tensor
    keys: Tensor  # 63 random bits for each, the same at any number of ranks
    shared_key: int  # the same for the whole global batch
    _seeds: np.ndarray  # their places among the relation's seeds


# Gives each negative's positive, ascending, its destination, and its source unless that is the
# positive's.
DrawNegatives = Callable[[Positives], tuple[np.ndarray, ...]]


class NegativeSampler:
    """Subclass this and write `sample` for negatives of your own."""

    def sample(self, positives: Positives) -> Any:
        """Destination ids, [positives, k], with -1 for none. Known positives are then dropped.

        Draw from `positives.keys` alone, and results do not depend on the number of ranks.
        It is called from several threads.
        """
        raise NotImplementedError

    def _bind(
        self, seeds: EdgeSeeds, relation: Relation, split: str, tabled: list[str]
    ) -> DrawNegatives:
        store, kept = _known(seeds, relation, split)
        count = seeds.graph.num_nodes(relation[2])

        def draw(positives: Positives) -> tuple[np.ndarray, np.ndarray]:
            src, place = positives.src.numpy(), f"The result of {type(self).__name__}.sample"
            given = self.sample(positives) if len(src) else src
            seed, dst = _flat(_matrix(place, given, len(src), count))
            free = ~store.has(kept, src[seed], dst)
            return seed[free], dst[free]

        return draw

    def _reads_table(self, split: str) -> bool:
        """The splits for which this holds are `tabled`, and share the dataset's table."""
        return False

    def __repr__(self) -> str:
        return type(self).__name__


class RandomNegatives(NegativeSampler):
    """Keeps each positive's source, and draws `count` destinations that it has no edge to.

    Args:
        by: "uniform", or "degree": in proportion to in-degree to the power of 0.75. Or "pairs",
            which draws uniform sources too, so that the scores of different sources compare.
        shared: Draw `count` for the whole global batch, which reads far fewer nodes. A positive
            skips those that it has an edge to. For training only.
    """

    def __init__(self, count: int = 1, *, by: str = "uniform", shared: bool = False) -> None:
        check_choice("by", by, ("uniform", "degree", "pairs"))
        check_choice(f"shared, by {by}", shared, (False,) if by == "pairs" else (True, False))
        self.count = check_int("The count of negatives", count, 0)
        self.by, self.shared = by, bool(shared)

    def _bind(
        self, seeds: EdgeSeeds, relation: Relation, split: str, tabled: list[str]
    ) -> DrawNegatives:
        (store, kept), loops = _known(seeds, relation, split), relation[0] != relation[2]
        totals = np.empty(0)
        if self.by == "degree":
            totals = np.cumsum(seeds.messages.in_degree(relation) ** _DEGREE_POWER)
        num_dst = seeds.graph.num_nodes(relation[2])

        def is_free(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
            free = loops | (src != dst)
            if split in _SIDES:
                free &= sides(src, dst) == _SIDES[split]
            free[free] = ~store.has(kept, src[free], dst[free])
            return free

        def draw(positives: Positives) -> tuple[np.ndarray, np.ndarray]:
            src, keys = positives.src.numpy(), positives.keys.numpy().view(np.uint64)
            if not self.shared:
                dst = draw_negatives(
                    is_free, store.any_rank, src, keys, self.count, totals, num_dst
                )
                return _flat(dst)
            pool = pick_many(np.uint64(positives.shared_key), self.count, totals, num_dst)
            dst = np.where(loops | (pool != src[:, None]), pool, -1)
            dst[tuple(store.joined(kept, src, pool))] = -1
            return _flat(dst)

        def draw_pairs(positives: Positives) -> tuple[np.ndarray, ...]:
            steps = GOLDEN * np.arange(1, self.count + 1, dtype=np.uint64)
            keys = mix_all((positives.keys.numpy().view(np.uint64)[:, None] + steps).ravel())
            src = (keys % np.uint64(seeds.graph.num_nodes(relation[0]))).astype(np.int64)
            drawn = draw_negatives(is_free, store.any_rank, src, mix_all(keys), 1, totals, num_dst)
            found, dst = _flat(drawn)
            return found // max(self.count, 1), dst, src[found]

        return draw_pairs if self.by == "pairs" else draw

    def __repr__(self) -> str:
        return f"RandomNegatives({self.count}, by={self.by!r}, shared={self.shared})"


class GivenNegatives(NegativeSampler):
    """The user's negatives, which are taken as they are.

    Args:
        train, val, test: Destination ids, [positives, k], with -1 for none: a row for each id that
            the task is given for that split. A dict by relation for several targets. Where there
            are none, they come from the dataset's `val_negatives` or `test_negatives`; or else a
            positive takes its source's pairs in `negatives`, which the splits divide evenly.
    """

    def __init__(self, *, train: Any = None, val: Any = None, test: Any = None) -> None:
        self._given = {"train": train, "val": val, "test": test}

    def _reads_table(self, split: str) -> bool:
        return self._given[split] is None

    def _bind(
        self, seeds: EdgeSeeds, relation: Relation, split: str, tabled: list[str]
    ) -> DrawNegatives:
        graph, chosen = seeds.graph, seeds.chosen[relation]
        place, given = f"The {split} negatives of {relation}", {}
        if self._given[split] is not None:
            given = for_targets(
                place, self._given[split], list(seeds.chosen), graph.schema.relation
            )
        if not given:
            store = graph.edge_stores[relation]
            if f"{split}_negatives" in store.label_edges:
                return _by_source(store, store.label_edges[f"{split}_negatives"])
            if f"{split}_pool" in store.label_edges:
                return Pool(store, store.label_edges[f"{split}_pool"], len(chosen))
            if "negatives" not in store.label_edges:
                raise InputError(
                    f"{place} are missing. Give `GivenNegatives({split}=...)`, or a `negatives` "
                    "table in the spec."
                )
            src, dst = store.read_label_edges("negatives").pairs()
            hashes = [graph.schema.id_maps[name].hashes for name in relation[::2]]
            turns = mix_all(hashes[0][src] + hashes[1][dst]) % np.uint64(len(tabled))
            mine = turns == tabled.index(split)
            share = CSR.of(src[mine], dst[mine], graph.num_nodes(relation[0]))
            return lambda positives: share.take(positives.src.numpy())
        if (rows := chosen.rows) is None:
            raise InputError(
                f"{place} need their positives. Give the task `{split}=` edge ids too."
            )
        matrix = _matrix(
            place, given.get(relation, []), chosen.listed, graph.num_nodes(relation[2])
        )
        return lambda positives: _flat(matrix[rows[positives._seeds]])


@dataclass(frozen=True)
class Pool:
    """Negatives that every positive is ranked against. They are dealt out evenly to the positives,
    so that each is scored once. A call also gives their sources.
    """

    store: EdgeStore
    pairs: CSR
    num_seeds: int

    def __call__(self, positives: Positives) -> tuple[np.ndarray, ...]:
        size = len(self.pairs.indices)
        firsts, lasts = ((positives._seeds + i) * size // self.num_seeds for i in (0, 1))
        places = expand(firsts, lasts - firsts)
        seed = np.repeat(np.arange(len(firsts)), lasts - firsts)
        dst = self.store.read_rows(self.pairs.indices, places)
        return seed, dst, destinations(self.pairs.indptr, places)


def _by_source(store: EdgeStore, pairs: CSR) -> DrawNegatives:
    def draw(positives: Positives) -> tuple[np.ndarray, np.ndarray]:
        seed, places = pairs.places(positives.src.numpy())
        return seed, store.read_rows(pairs.indices, places)

    return draw


def as_negatives(option: str, value: Any) -> NegativeSampler:
    if isinstance(value, NegativeSampler):
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(
            f"{option} must be a count or a NegativeSampler such as `RandomNegatives(5)`, "
            f"not {value!r:.80}."
        )
    return RandomNegatives(check_int(option, value, 0))


def _known(seeds: EdgeSeeds, relation: Relation, split: str) -> tuple[EdgeStore, np.ndarray]:
    """The edges to avoid. In training, avoiding held-out ones too would give them away."""
    store = seeds.graph.edge_stores[relation]
    kept = seeds.messages.kept(relation) if split == "train" else NO_MASK.kept
    return store, kept


def _matrix(place: str, values: Any, rows: int, count: int) -> np.ndarray:
    matrix = as_integers(place, values).astype(np.int64, copy=False)
    if matrix.ndim not in (1, 2) or len(matrix) != rows:
        raise InputError(f"{place} must have the shape [{rows}, k], not {list(matrix.shape)}.")
    check_range(place, matrix[matrix != -1], count)
    return matrix if matrix.ndim == 2 else matrix[:, None]


def _flat(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    real = matrix >= 0
    return np.nonzero(real)[0], matrix[real]
