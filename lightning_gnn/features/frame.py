"""Lazy rows of stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lightning_gnn.errors import InputError, suggest
from lightning_gnn.kernels.cpu.gather import gather_rows

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]


@dataclass(frozen=True)
class Move:
    """A transfer to `device`: `send` takes what exists now, and lazy rows follow when read."""

    device: torch.device
    send: Callable[[Tensor], Tensor]
    keep: Callable[[Tensor], object] = id  # is shown each tensor that a later read will use


class Reader(Protocol):
    """Gathers rows onto a device."""

    device: torch.device

    def gather(self, array: Tensor, index: Tensor) -> Tensor: ...

    def holds(self, tensor: Tensor) -> bool: ...


class Column:
    """`storage[index]` as `dtype` on `device`, made at the first read.

    The index stays where it was made, wherever the rows go.
    """

    def __init__(
        self,
        storage: Tensor,
        index: Tensor | Column | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        reader: Reader | None = None,
    ) -> None:
        self.storage = storage
        self.dtype = dtype or storage.dtype
        self.device = device or (reader or storage).device
        self._reader = reader
        self._index = index
        self._rows: Tensor | None = None

    def __len__(self) -> int:
        return len(self.storage if self._index is None else self._index)

    @property
    def index(self) -> Tensor | None:
        return self._index.read() if isinstance(self._index, Column) else self._index

    @property
    def is_lazy(self) -> bool:
        return self._rows is None

    def read(self, allocate: Allocator | None = None) -> Tensor:
        """The rows. `allocate` gives the memory for those that are gathered on the host."""
        if self._rows is None:
            self._rows = self._gather(allocate).to(self.device, self.dtype)
        return self._rows

    def head(self, count: int) -> Column:
        """The first `count` rows, without reading any."""
        index = self.index
        if not self.is_lazy or index is None:
            return Column(self.read()[:count])
        return Column(self.storage, index[:count], self.dtype, self.device, self._reader)

    def moved(self, move: Move) -> Column:
        if self.is_lazy:
            self._show(move.keep)
            return Column(self.storage, self._index, self.dtype, move.device, self._reader)
        return Column(move.send(self.read()))

    def _show(self, keep: Callable[[Tensor], object]) -> None:
        for part in (self.storage, self._index, self._rows):
            if isinstance(part, Column):
                part._show(keep)
            elif part is not None:
                keep(part)

    def _gather(self, allocate: Allocator | None) -> Tensor:
        storage, index = self.storage, self.index
        if index is None:
            return storage
        if self._reader:
            return self._reader.gather(storage, index)
        if not storage.is_cpu or storage.requires_grad or not storage.is_contiguous():
            return storage[index]
        shape = (len(index), *storage.shape[1:])
        out = allocate(shape, storage.dtype) if allocate else storage.new_empty(shape)
        gather_rows(storage, index, out)
        return out


class Frame(MutableMapping[str, Tensor]):
    """Features by name, with one row count. Reading a lazy one gathers it."""

    def __init__(self, columns: Mapping[str, Column], num_rows: int) -> None:
        self._columns = dict(columns)
        self.num_rows = num_rows

    @classmethod
    def select(
        cls,
        stores: Mapping[str, Tensor],
        index: Tensor | Column,
        floats: torch.dtype | None = None,
        reader: Reader | None = None,
    ) -> Frame:
        """Rows `index` of each store, lazily, with floating ones cast to `floats`."""
        columns = {
            name: Column(store, index, floats if store.is_floating_point() else None, reader=reader)
            for name, store in stores.items()
        }
        return cls(columns, len(index))

    def column(self, name: str) -> Column:
        if name not in self._columns:
            raise KeyError(f"There is no feature {name!r}. {suggest(name, self._columns)}")
        return self._columns[name]

    def head(self, count: int) -> Frame:
        return Frame({name: column.head(count) for name, column in self._columns.items()}, count)

    def moved(self, move: Move) -> Frame:
        return Frame({name: c.moved(move) for name, c in self._columns.items()}, self.num_rows)

    def __getitem__(self, name: str) -> Tensor:
        return self.column(name).read()

    def __setitem__(self, name: str, rows: Tensor) -> None:
        if len(rows) != self.num_rows:
            raise InputError(f"{name!r} has {len(rows)} rows, but the frame has {self.num_rows}.")
        self._columns[name] = Column(rows)

    def __delitem__(self, name: str) -> None:
        del self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Frame({self.num_rows} rows: {', '.join(self._columns)})"
