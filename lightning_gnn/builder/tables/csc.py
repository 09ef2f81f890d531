"""Writing sorted pairs as compressed sparse columns. Every function here is collective.

An edge is a record whose "key" is its column (the destination), whose "other" is its row (the
source), and whose "rank" orders parallel edges.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.storage.output import Folder
from lightning_gnn.builder.storage.scratch import Spill
from lightning_gnn.builder.storage.sorter import Fields, FieldTypes, Sorter
from lightning_gnn.kernels.cpu.csc import index_dtype
from lightning_gnn.kernels.cpu.pairs import destinations
from lightning_gnn.kernels.cpu.records import count_ids

T = TypeVar("T")
INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class WrittenCSC:
    """A relation that has been written, with this machine's rows mapped."""

    indptr: np.ndarray
    rows: Fields  # this machine's, of each array
    bounds: list[int]  # of each machine's edges
    splits: dict[str, int]

    def flipped(
        self,
        context: BuildContext,
        field_types: FieldTypes,
        bounds: Sequence[int],
        rank: str | None,
    ) -> Sorter:
        """Sort the edges by source. The array named `rank`, or else the position, breaks ties."""
        first = self.bounds[context.hosts.rank]
        indices = self.rows["indices"]
        rank_dtype = self.rows[rank].dtype if rank else self.indptr.dtype
        sorter = pair_sorter(context, field_types, bounds, len(self.indptr) - 1, rank_dtype)

        def records(part: slice) -> Fields:
            positions = np.arange(first + part.start, first + part.stop)
            fields = {name: self.rows[name][part] for name in field_types}
            fields["key"] = indices[part]
            fields["other"] = destinations(self.indptr, positions)
            fields["rank"] = self.rows[rank][part] if rank else positions
            return fields

        sorter.fill(records, context.slices(len(indices), 2 * sorter.row_bytes))
        return sorter


def pair_sorter(
    context: BuildContext,
    field_types: FieldTypes,
    bounds: Sequence[int],
    num_others: int,
    rank_dtype: np.dtype,
) -> Sorter:
    """Make a sorter for edges that have the attributes `field_types`."""
    record_types: FieldTypes = {"other": (index_dtype(num_others), ()), "rank": (rank_dtype, ())}
    return Sorter(context, record_types | field_types, bounds)


def sorted_runs(sorter: Sorter) -> Iterator[Fields]:
    return (run.fields for run in sorter.sorted())


def write_csc(
    folder: Folder,
    runs: Iterable[Fields],
    count: int,
    field_types: FieldTypes,
    *,
    num_others: int,
    num_keys: int,
    degree_name: str,
    rank_name: str,
) -> WrittenCSC:
    """Write sorted edges as `indptr`, `indices` and the arrays in `field_types`.

    `runs` has this machine's `count` edges. The degrees of the "other" ends are saved as
    `degree_name`, and the ranks as `rank_name`.
    """
    context = folder.context
    bounds = context.hosts.bounds(count)
    offset_dtype = index_dtype(bounds[-1])
    indptr = context.scratch.zeros(num_keys + 1, offset_dtype)
    degree = context.scratch.zeros(num_others, offset_dtype)

    def parts() -> Iterator[Fields]:
        with context.progress_bar("Sorting edges", count) as bar:
            for fields in runs:
                count_ids(fields["key"], indptr[1:])
                count_ids(fields["other"], degree)
                yield fields | {"indices": fields["other"], rank_name: fields["rank"]}
                bar.update(len(fields["key"]))

    array_types: FieldTypes = {"indices": (index_dtype(num_others), ()), **field_types}
    rows, splits = folder.write(array_types, parts(), bounds)
    folder.save("indptr", _accumulate(context, indptr))
    folder.save(degree_name, context.hosts.sum(degree))
    return WrittenCSC(indptr, rows, bounds, splits)


def write_csr(
    folder: Folder,
    pairs: Callable[[T], tuple[np.ndarray, np.ndarray]],
    items: Iterable[T],
    bounds: Sequence[int],
    distinct: bool = True,
) -> int:
    """Write the owners and ids that `pairs` gives for each item as a `CSR`, and count them.

    With `distinct`, a pair that occurs several times is written once.
    """

    def records(item: T) -> Fields:
        owners, ids = pairs(item)
        return {"key": owners, "other": ids, "rank": np.zeros(())}

    context = folder.context
    sorter = pair_sorter(context, {}, bounds, 2**62, INT64)
    sorter.fill(records, items)
    indptr = context.scratch.zeros(bounds[-1] + 1, INT64)
    kept_ids = Spill(context.scratch, INT64)
    for run in sorter.sorted():
        owners, ids = run.fields["key"], run.fields["other"]
        keep = np.ones(len(ids), bool)
        if distinct:
            keep[1:] = (np.diff(owners) != 0) | (np.diff(ids) != 0)
        count_ids(owners[keep], indptr[1:])
        kept_ids.append(ids[keep])
    pair_bounds = context.hosts.bounds(kept_ids.count)
    indices = kept_ids.read()
    parts = ({"indices": indices[part]} for part in context.slices(len(indices)))
    folder.write({"indices": (INT64, ())}, parts, pair_bounds)
    folder.save("indptr", _accumulate(context, indptr))
    return pair_bounds[-1]


def _accumulate(context: BuildContext, counts: np.ndarray) -> np.ndarray:
    """Sum `counts` over the machines, and replace them by their running total."""
    context.hosts.sum(counts)
    # In parts, as NumPy would copy an input that is also the output.
    for part in context.slices(len(counts)):
        carried = counts[part.start - 1] if part.start else 0
        counts[part] = np.cumsum(counts[part]) + carried
    return counts
