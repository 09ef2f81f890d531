"""Writing sorted pairs as compressed columns. All of it is collective."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.storage.output import Folder
from lightning_gnn.builder.storage.scratch import Spill
from lightning_gnn.builder.storage.sorter import Fields, Kinds, Sorter
from lightning_gnn.kernels.cpu.csc import index_dtype
from lightning_gnn.kernels.cpu.pairs import destinations
from lightning_gnn.kernels.cpu.records import count_ids

T = TypeVar("T")
INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Written:
    indptr: np.ndarray
    rows: Fields  # this machine's, of each array
    bounds: list[int]  # of each machine's edges
    splits: dict[str, int]

    def flipped(
        self, context: BuildContext, kinds: Kinds, bounds: Sequence[int], rank: str | None
    ) -> Sorter:
        """The edges by source. Ties go by the array `rank`, or else by position."""
        first, indices = self.bounds[context.hosts.rank], self.rows["indices"]
        ranks = self.rows[rank].dtype if rank else self.indptr.dtype
        sorter = pair_sorter(context, kinds, bounds, len(self.indptr) - 1, ranks)

        def records(part: slice) -> Fields:
            positions = np.arange(first + part.start, first + part.stop)
            fields = {name: self.rows[name][part] for name in kinds}
            ends = {"key": indices[part], "other": destinations(self.indptr, positions)}
            return fields | ends | {"rank": self.rows[rank][part] if rank else positions}

        sorter.fill(records, context.slices(len(indices), 2 * sorter.row_bytes))
        return sorter


def pair_sorter(
    context: BuildContext, kinds: Kinds, bounds: Sequence[int], others: int, ranks: np.dtype
) -> Sorter:
    return Sorter(
        context, {"other": (index_dtype(others), ()), "rank": (ranks, ()), **kinds}, bounds
    )


def write_csc(
    folder: Folder,
    sorter: Sorter,
    kinds: Kinds,
    sizes: tuple[int, int],
    names: tuple[str, str],
    finish: Callable[[Fields], Fields],
) -> Written:
    """`sizes` counts the others and the keys. `names` are those of the arrays of the others'
    degrees and of the ranks, which `finish` may change first.
    """
    context, bounds = folder.context, folder.context.hosts.bounds(sorter.count)
    offset = index_dtype(bounds[-1])
    indptr, degree = (
        context.scratch.zeros(sizes[1] + 1, offset),
        context.scratch.zeros(sizes[0], offset),
    )

    def parts() -> Iterator[Fields]:
        with context.bar("Sorting edges", sorter.count) as bar:
            for run in sorter.sorted():
                count_ids(run.fields["key"], indptr[1:])
                count_ids(run.fields["other"], degree)
                fields = finish(run.fields)
                yield fields | {"indices": fields["other"], names[1]: fields["rank"]}
                bar.update(len(fields["key"]))

    rows, splits = folder.write({"indices": (index_dtype(sizes[0]), ()), **kinds}, parts(), bounds)
    folder.save("indptr", _accumulated(context, indptr))
    folder.save(names[0], context.hosts.sum(degree))
    return Written(indptr, rows, bounds, splits)


def write_lists(
    folder: Folder,
    pairs: Callable[[T], tuple[np.ndarray, np.ndarray]],
    items: Iterable[T],
    bounds: Sequence[int],
    distinct: bool = True,
) -> int:
    """As `CSR`, from each item's owners and ids. Returns the number of pairs."""
    context = folder.context
    sorter = pair_sorter(context, {}, bounds, 2**62, INT64)
    sorter.fill(lambda item: dict(zip(("key", "other"), pairs(item)), rank=np.zeros(())), items)
    indptr, kept = context.scratch.zeros(bounds[-1] + 1, INT64), Spill(context.scratch, INT64)
    for run in sorter.sorted():
        owners, ids = run.fields["key"], run.fields["other"]
        new = np.ones(len(ids), bool)
        new[1:] = (np.diff(owners) != 0) | (np.diff(ids) != 0) | (not distinct)
        count_ids(owners[new], indptr[1:])
        kept.append(ids[new])
    cuts, indices = context.hosts.bounds(kept.count), kept.read()
    parts = ({"indices": indices[part]} for part in context.slices(len(indices)))
    folder.write({"indices": (INT64, ())}, parts, cuts)
    folder.save("indptr", _accumulated(context, indptr))
    return cuts[-1]


def _accumulated(context: BuildContext, counts: np.ndarray) -> np.ndarray:
    """In parts, as NumPy would copy an input that is also the output."""
    context.hosts.sum(counts)
    for part in context.slices(len(counts)):
        counts[part] = np.cumsum(counts[part]) + (counts[part.start - 1] if part.start else 0)
    return counts
