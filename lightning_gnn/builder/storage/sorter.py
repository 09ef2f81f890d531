"""Bringing records to the machine that owns their key, and there into order, beyond memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.storage.scratch import Spill
from lightning_gnn.kernels.cpu import records as kernels
from lightning_gnn.kernels.cpu.csc import index_dtype

T = TypeVar("T")
Fields = dict[str, np.ndarray]
Kinds = dict[str, tuple[np.dtype, tuple[int, ...]]]  # of fields: dtype, and the shape of one row
_BUCKETS = 2048


class Run(NamedTuple):
    """The records with keys in [first, last), in order."""

    first: int
    last: int
    fields: Fields


class Sorter:
    """Records have a "key". Machine m owns the keys from `bounds[m]` to `bounds[m + 1]`.

    They are spilled in buckets of neighbouring keys, which are then sorted a few at a time.
    """

    def __init__(self, context: BuildContext, kinds: Kinds, bounds: Sequence[int]) -> None:
        self._context, self._bounds = context, np.array(bounds)
        kinds = {"key": (index_dtype(bounds[-1]), ()), **kinds}
        self._dtype = np.dtype([(name, *kind) for name, kind in kinds.items()])
        self._first, self._last = bounds[context.hosts.rank], bounds[context.hosts.rank + 1]
        self._shift = (max(self._last - self._first - 1, 0) // _BUCKETS).bit_length()
        self._buckets = -(-(self._last - self._first) >> self._shift)
        self._data, self._runs = Spill(context.scratch, np.uint8), Spill(context.scratch, np.int64)
        self._sizes = np.zeros(self._buckets, np.int64)
        self.count = 0  # on this machine

    @property
    def row_bytes(self) -> int:
        """What one record may take while it is sent: all machines can send to one."""
        return self._dtype.itemsize * self._context.hosts.size

    def fill(self, make: Callable[[T], Fields], items: Iterable[T]) -> None:
        """Collective. `make` runs on several threads."""
        hosts, none = (
            self._context.hosts,
            (np.empty(0, self._dtype), np.zeros(len(self._bounds), int)),
        )
        prepared = self._context.ahead(lambda item: self._prepare(make(item)), items)
        for part in hosts.rounds(prepared):
            records, starts = part or none
            if hosts.size > 1:
                records, starts = self._by_bucket(hosts.swap(records, np.diff(starts).tolist()))
            self._data.append(_bytes(records))
            self._runs.append(starts + self.count)
            self._sizes += np.diff(starts)
            self.count += len(records)

    def placed(self, blanks: Fields) -> Iterator[Run]:
        """A row for each key. Where it has no record, that of `blanks`, or zeros."""

        def place(span: tuple[int, int]) -> Run:
            first, last, records, _ = self._collect(*span)
            order = np.full(last - first, -1, index_dtype(len(records)))
            order[records["key"] - first] = np.arange(len(records))
            fields = self._take(records, order, self._names[1:])
            for name, blank in blanks.items():
                fields[name][order < 0] = blank
            return Run(first, last, fields)

        return self._context.ahead(place, self._spans(np.full(self._buckets, 1 << self._shift)))

    def sorted(self) -> Iterator[Run]:
        """By key, then by the field "other", then by "rank"."""

        def sort(span: tuple[int, int]) -> Run:
            first, last, records, starts = self._collect(*span)
            work = self._array((3, len(records)), index_dtype(len(records)))
            by = {n: self._array((len(records),), self._dtype[n]) for n in ("key", "other", "rank")}
            for name, column in by.items():
                column[:] = records[name]
            kernels.sort_pairs(*by.values(), starts, work)
            return Run(first, last, self._take(records, work[0], self._names))

        return self._context.ahead(sort, self._spans(self._sizes))

    @property
    def _names(self) -> tuple[str, ...]:
        return self._dtype.names or ()

    def _prepare(self, fields: Fields) -> tuple[np.ndarray, np.ndarray]:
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
        """Ranges of buckets that fit a chunk, unless one alone does not."""
        self._stored = self._data.read().reshape(self.count, self._dtype.itemsize)
        self._starts = self._runs.read().reshape(-1, self._buckets + 1)
        most, start, total = self._context.options.chunk_bytes // self._dtype.itemsize, 0, 0
        for bucket, size in enumerate(np.maximum(sizes, 1 << self._shift).tolist()):
            if total + size > most and bucket > start:
                yield start, bucket
                start, total = bucket, 0
            total += size
        if self._buckets:
            yield start, self._buckets

    def _collect(self, start: int, stop: int) -> tuple[int, int, np.ndarray, np.ndarray]:
        starts = np.concatenate([[0], np.cumsum(self._sizes[start:stop])])
        records = self._array((int(starts[-1]),), self._dtype)
        kernels.collect(self._stored, self._starts, start, stop, _bytes(records))
        first, last = (min(self._first + (b << self._shift), self._last) for b in (start, stop))
        return first, last, records, starts

    def _take(self, records: np.ndarray, order: np.ndarray, names: Sequence[str]) -> Fields:
        fields: Fields = {}
        layout: Any = self._dtype.fields
        for name in names:
            kind, offset = layout[name][:2]
            fields[name] = out = self._array((len(order), *kind.shape), kind.base)
            width = (len(order), kind.itemsize)
            kernels.take_field(_bytes(records), offset, order, out.view(np.uint8).reshape(width))
        return fields

    def _array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A hub's bucket can exceed any budget."""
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
