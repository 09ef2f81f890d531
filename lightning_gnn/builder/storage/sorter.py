"""An external sort, which first sends each record to the machine that owns its key."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.storage.scratch import Spill
from lightning_gnn.kernels.cpu import records as kernels
from lightning_gnn.kernels.cpu.csc import index_dtype

T = TypeVar("T")
Fields = dict[str, np.ndarray]
FieldTypes = dict[str, tuple[np.dtype, tuple[int, ...]]]  # by field: dtype, and a row's shape
_BUCKETS = 2048


class Run(NamedTuple):
    """The records with keys in [first, last), in order."""

    first: int
    last: int
    fields: Fields


class Sorter:
    """Sorts records by their field "key", across machines and beyond the size of memory.

    Machine m owns the keys from `bounds[m]` to `bounds[m + 1]`. `fill` spills the records in
    buckets of neighbouring keys. `sorted` or `placed` then reads a few buckets at a time.
    """

    def __init__(
        self, context: BuildContext, field_types: FieldTypes, bounds: Sequence[int]
    ) -> None:
        self._context = context
        self._bounds = np.array(bounds)
        field_types = {"key": (index_dtype(bounds[-1]), ()), **field_types}
        self._dtype = np.dtype(
            [(name, dtype, shape) for name, (dtype, shape) in field_types.items()]
        )
        self._first, self._last = bounds[context.hosts.rank], bounds[context.hosts.rank + 1]
        num_keys = self._last - self._first
        # A bucket covers a power of two of keys, so that a shift finds a key's bucket.
        self._shift = (max(num_keys - 1, 0) // _BUCKETS).bit_length()
        self._bucket_width = 1 << self._shift
        self._buckets = (num_keys + self._bucket_width - 1) // self._bucket_width
        self._data = Spill(context.scratch, np.uint8)
        self._runs = Spill(context.scratch, np.int64)  # for each batch, where its buckets start
        self._sizes = np.zeros(self._buckets, np.int64)
        self.count = 0  # on this machine

    @property
    def row_bytes(self) -> int:
        """The memory to allow for each record that is sent, as all machines may send to one."""
        return self._dtype.itemsize * self._context.hosts.size

    def fill(self, make: Callable[[T], Fields], items: Iterable[T]) -> None:
        """Add the records `make(item)` of each item, on several threads. This is collective."""
        hosts = self._context.hosts
        no_records = (np.empty(0, self._dtype), np.zeros(len(self._bounds), int))
        prepared = self._context.map_ahead(lambda item: self._prepare(make(item)), items)
        for batch in hosts.rounds(prepared):
            records, starts = no_records if batch is None else batch
            if hosts.size > 1:
                records, starts = self._by_bucket(hosts.swap(records, np.diff(starts).tolist()))
            self._data.append(_bytes(records))
            self._runs.append(starts + self.count)
            self._sizes += np.diff(starts)
            self.count += len(records)

    def placed(self, fill_values: Fields) -> Iterator[Run]:
        """Yield one row for each key. A key with no record gets the fill values, or else zeros."""

        def place(span: tuple[int, int]) -> Run:
            first, last, records, _ = self._collect(*span)
            order = np.full(last - first, -1, index_dtype(len(records)))
            order[records["key"] - first] = np.arange(len(records))
            fields = self._take(records, order, self._names[1:])
            for name, fill_value in fill_values.items():
                fields[name][order < 0] = fill_value
            return Run(first, last, fields)

        return self._context.map_ahead(
            place, self._spans(np.full(self._buckets, self._bucket_width))
        )

    def sorted(self) -> Iterator[Run]:
        """Yield the records in the order of their fields "key", "other" and "rank"."""

        def sort(span: tuple[int, int]) -> Run:
            first, last, records, starts = self._collect(*span)
            work = self._array((3, len(records)), index_dtype(len(records)))
            sort_columns = []
            for name in ("key", "other", "rank"):
                column = self._array((len(records),), self._dtype[name])
                column[:] = records[name]
                sort_columns.append(column)
            keys, others, ranks = sort_columns
            kernels.sort_pairs(keys, others, ranks, starts, work)
            return Run(first, last, self._take(records, work[0], self._names))

        return self._context.map_ahead(sort, self._spans(self._sizes))

    @property
    def _names(self) -> tuple[str, ...]:
        return self._dtype.names or ()

    def _prepare(self, fields: Fields) -> tuple[np.ndarray, np.ndarray]:
        """Pack the fields into records, grouped by machine or, on one machine, by bucket."""
        records = np.empty(len(fields["key"]), self._dtype)
        for name in self._names:
            records[name] = fields[name]
        if self._context.hosts.size == 1:
            return self._by_bucket(records)
        owners = np.searchsorted(self._bounds[1:], records["key"], "right").astype(np.int32)
        return _distribute(records, owners, self._context.hosts.size)

    def _by_bucket(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes = ((records["key"] - self._first) >> self._shift).astype(np.int32, copy=False)
        return _distribute(records, codes, self._buckets)

    def _spans(self, sizes: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield ranges of buckets that fit into a chunk. A larger bucket is a range of its own."""
        self._stored = self._data.read().reshape(self.count, self._dtype.itemsize)
        self._starts = self._runs.read().reshape(-1, self._buckets + 1)
        max_records = self._context.options.chunk_bytes // self._dtype.itemsize
        before = np.concatenate([[0], np.cumsum(np.maximum(sizes, self._bucket_width))])
        start = 0
        while start < self._buckets:
            fitting = int(np.searchsorted(before, before[start] + max_records, "right")) - 1
            stop = max(fitting, start + 1)
            yield start, stop
            start = stop

    def _collect(self, start: int, stop: int) -> tuple[int, int, np.ndarray, np.ndarray]:
        """Read a range of buckets. Returns its key range, its records and each bucket's start."""
        starts = np.concatenate([[0], np.cumsum(self._sizes[start:stop])])
        records = self._array((int(starts[-1]),), self._dtype)
        kernels.collect(self._stored, self._starts, start, stop, _bytes(records))
        first = min(self._first + start * self._bucket_width, self._last)
        last = min(self._first + stop * self._bucket_width, self._last)
        return first, last, records, starts

    def _take(self, records: np.ndarray, order: np.ndarray, names: Sequence[str]) -> Fields:
        fields: Fields = {}
        assert self._dtype.fields is not None
        for name in names:
            dtype, offset = self._dtype.fields[name][:2]
            out = self._array((len(order), *dtype.shape), dtype.base)
            out_bytes = out.view(np.uint8).reshape(len(order), dtype.itemsize)
            kernels.take_field(_bytes(records), offset, order, out_bytes)
            fields[name] = out
        return fields

    def _array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Allocate zeros, in scratch space if they are many: a hub's bucket can be of any size."""
        if np.prod(shape) * dtype.itemsize > 2 * self._context.options.chunk_bytes:
            return self._context.scratch.zeros(shape, dtype)
        return np.zeros(shape, dtype)


def _distribute(
    records: np.ndarray, codes: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    out = np.empty_like(records)
    return out, kernels.distribute(_bytes(records), codes, count, _bytes(out))


def _bytes(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint8).reshape(len(records), records.itemsize)
