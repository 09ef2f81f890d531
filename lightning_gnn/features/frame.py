"""Named columns with one row count: the features of a graph and of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from lightning_gnn.errors import InputError, check_int, suggest
from lightning_gnn.features.column import Column, Locate, Move, Scheme, row_ids
from lightning_gnn.kernels.eager import eager

# (shape, dtype, device) to blank rows.
Initializer = Callable[[tuple[int, ...], torch.dtype, torch.device], Tensor]


class Frame(MutableMapping[str, Tensor]):
    """Features by name. `frame[name]` reads a column; one that is never read costs nothing.

    No method writes into a tensor: an edit replaces the frame's column. So autograd works, and
    other frames and the stored dataset stay as they are.

    Args:
        columns: Tensors, `Column`s or `FeatureStore`s, by name.
        num_rows: Defaults to that of the first column.

    Attributes:
        num_rows: The number of rows in every column. `len(frame)` counts the columns.

    Example:
        >>> frame = lg.Frame({"x": torch.zeros(4, 2), "age": torch.arange(4)})
        >>> frame.select([3, 0])["age"]
        tensor([3, 0])
        >>> frame.half().schemes["x"]
        Scheme(shape=(2,), dtype=torch.float16)
    """

    def __init__(
        self, columns: Mapping[str, Any] | None = None, num_rows: int | None = None
    ) -> None:
        self._columns = _columns_of(columns or {})
        first = len(next(iter(self._columns.values()), ()))
        self.num_rows = first if num_rows is None else check_int("num_rows", num_rows, 0)
        self._open = num_rows is None and not self._columns  # for its first column to decide
        self._initializers: dict[str | None, Initializer] = {}
        for name, column in self._columns.items():
            _check_count(name, column, self.num_rows)

    @eager
    def __getitem__(self, name: str) -> Tensor:
        return self.column(name).read()

    def __setitem__(self, name: str, rows: Any) -> None:
        column = _columns_of({name: rows})[name]
        if self._open and not self.num_rows and not self._columns:
            self.num_rows = len(column)
        self._columns[name] = _check_count(name, column, self.num_rows)
        self._open = False

    def __delitem__(self, name: str) -> None:
        self.column(name)
        del self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Frame({self.num_rows} rows: {', '.join(self._columns)})"

    def column(self, name: str) -> Column:
        """Get a column without reading it.

        Args:
            name: The feature.

        Returns:
            Its lazy `Column`.
        """
        if name not in self._columns:
            raise KeyError(f"There is no feature {name!r}. {suggest(name, self._columns)}")
        return self._columns[name]

    @property
    def columns(self) -> dict[str, Column]:
        """All columns by name, without reading them."""
        return dict(self._columns)

    @property
    def schemes(self) -> dict[str, Scheme]:
        """The row shape and dtype of each column, by name."""
        return {name: column.scheme for name, column in self._columns.items()}

    # New frames, which read nothing.

    def select(self, rows: Any) -> Frame:
        """Choose some rows, without reading them. Chained selections become one index.

        Args:
            rows: Ids, a boolean mask or a slice.

        Returns:
            A new frame.
        """
        return self.at(row_ids(rows, self.num_rows))

    def to(self, device: Any = None, dtype: torch.dtype | None = None, **_: Any) -> Frame:
        """Move the columns, or cast the floating ones, without reading them.

        Args:
            device: The device to read them to. A dtype may take its place, as in `Tensor.to`.
            dtype: A floating dtype. Integer columns are left alone.

        Returns:
            A new frame.
        """
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not dtype.is_floating_point:
            raise InputError(f"A frame casts to floating dtypes, not {dtype}. Cast one `column`.")
        return self._map(lambda c: c.to(device, dtype if c.dtype.is_floating_point else None))

    def half(self) -> Frame:
        """Cast the floating columns to float16, without reading them.

        Returns:
            A new frame.
        """
        return self.to(torch.float16)

    def bfloat16(self) -> Frame:
        """Cast the floating columns to bfloat16, without reading them.

        Returns:
            A new frame.
        """
        return self.to(torch.bfloat16)

    def float(self) -> Frame:
        """Cast the floating columns to float32, without reading them.

        Returns:
            A new frame.
        """
        return self.to(torch.float32)

    def double(self) -> Frame:
        """Cast the floating columns to float64, without reading them.

        Returns:
            A new frame.
        """
        return self.to(torch.float64)

    def clone(self, deep: bool = False) -> Frame:
        """Copy the frame.

        Args:
            deep: Whether to copy the tensors too, which reads them. Otherwise they are shared.

        Returns:
            A new frame.
        """
        return self._map(lambda column: Column(column.to().read().clone()) if deep else column)

    __copy__ = clone

    # Edits. One that fails changes nothing.

    def set_initializer(self, initializer: Initializer, name: str | None = None) -> None:
        """Set what blank rows are made by. Without an initializer they are zeros.

        Args:
            initializer: Called as `initializer(shape, dtype, device)`, and returns such a tensor.
            name: The column that it is for. By default, all that have none of their own.
        """
        self._initializers[name] = initializer

    def add_column(self, name: str, scheme: tuple[Any, torch.dtype], device: Any = "cpu") -> None:
        """Add a column of blank rows.

        Args:
            name: A name that the frame does not have yet.
            scheme: The shape of a row, and the dtype.
            device: Where to make it.
        """
        if name in self:
            raise InputError(f"The frame has {name!r} already. Delete it first, or assign to it.")
        scheme = Scheme(tuple(scheme[0]), scheme[1])
        self[name] = self._blank(name, scheme, torch.device(device), self.num_rows)

    def add_rows(self, count: int) -> None:
        """Add blank rows at the end.

        Args:
            count: How many.
        """
        self.append(Frame(num_rows=check_int("count", count, 0)))

    def append(self, other: Mapping[str, Any]) -> None:
        """Add rows at the end. A column that either side lacks is padded with blank rows.

        Args:
            other: A frame, or tensors by name, with the same schemes as the columns here.
        """
        if not isinstance(other, Frame):
            other = Frame(other)
        joined = {}
        for name, like in (other.columns | self.columns).items():
            parts = [
                _conform(name, frame.column(name), like)
                if name in frame
                else self._blank(name, like.scheme, like.device, frame.num_rows)
                for frame in (self, other)
            ]
            joined[name] = Column(torch.cat(parts))
        self._columns |= joined
        self.num_rows += other.num_rows

    def update_rows(self, rows: Any, values: Mapping[str, Any]) -> None:
        """Replace some rows of some columns, out of place, so gradients reach old and new rows.

        Args:
            rows: Distinct ids, a boolean mask or a slice.
            values: The new rows, by name. A new column is blank elsewhere.
        """
        ids = row_ids(rows, self.num_rows)
        updated = {}
        if len(ids.unique()) < len(ids):
            raise InputError("update_rows got a row twice. Give each once.")
        for name, new in _columns_of(values).items():
            if len(new) != len(ids):
                raise InputError(f"{name!r} has {len(new)} rows, but {len(ids)} are to be updated.")
            like = self._columns.get(name, new)
            if name in self:
                old = self[name]
            else:
                old = self._blank(name, new.scheme, new.device, self.num_rows)
            updated[name] = Column(old.index_put((ids.to(old.device),), _conform(name, new, like)))
        self._columns |= updated

    # For asynchronous copies to a GPU.

    def pin(self) -> None:
        """Read every column into pinned host memory."""
        if not torch.cuda.is_available():
            raise InputError("Pinning needs a CUDA device, and there is none.")
        self._columns = self._map(lambda c: Column(c.to("cpu").read().pin_memory()))._columns

    def unpin(self) -> None:
        """Copy the pinned columns to ordinary memory."""
        for name in list(filter(self._is_pinned, self)):
            self[name] = torch.empty(self[name].shape, dtype=self[name].dtype).copy_(self[name])

    def is_pinned(self) -> bool:
        """Test whether the frame is in pinned memory.

        Returns:
            Whether it has columns, and all of them are pinned.
        """
        return bool(self) and all(map(self._is_pinned, self))

    def record_stream(self, stream: Any) -> None:
        """Call `Tensor.record_stream` on all that the frame holds on a GPU, ids included.

        Args:
            stream: The CUDA stream that will use the frame.
        """

        def record(tensor: Tensor) -> None:
            if tensor.is_cuda:
                tensor.record_stream(stream)

        for column in self._columns.values():
            column.for_each_tensor(record)

    # For the loader.

    def at(self, ids: Tensor | Column) -> Frame:
        return self._map(lambda column: column.at(ids), len(ids))

    def head(self, count: int) -> Frame:
        return self._map(lambda column: column.head(count), count)

    def located(self, locate: Locate) -> Frame:
        return self._map(lambda column: column.located(locate))

    def moved(self, move: Move) -> Frame:
        return self._map(lambda column: column.moved(move))

    def _map(self, change: Callable[[Column], Column], num_rows: int | None = None) -> Frame:
        frame = object.__new__(Frame)  # nothing needs checking, and this runs often
        frame._columns = {name: change(column) for name, column in self._columns.items()}
        frame.num_rows = self.num_rows if num_rows is None else num_rows
        frame._initializers = dict(self._initializers)
        frame._open = False
        return frame

    def _is_pinned(self, name: str) -> bool:
        column = self.column(name)
        return column.is_direct and column.index is None and self[name].is_pinned()

    def _blank(self, name: str, scheme: Scheme, device: torch.device, count: int) -> Tensor:
        shape = (count, *scheme.shape)
        initializer = self._initializers.get(name) or self._initializers.get(None)
        if not initializer:
            return torch.zeros(shape, dtype=scheme.dtype, device=device)
        rows = initializer(shape, scheme.dtype, device)
        if (tuple(rows.shape), rows.dtype) != (shape, scheme.dtype):
            raise InputError(
                f"The initializer for {name!r} gave {rows.dtype} of shape {tuple(rows.shape)}; "
                f"expected {scheme.dtype} of shape {shape}."
            )
        return rows.to(device)


def _columns_of(values: Mapping[str, Any]) -> dict[str, Column]:
    if isinstance(values, Frame):
        return values.columns
    return {name: v if isinstance(v, Column) else Column(v) for name, v in values.items()}


def _check_count(name: str, column: Column, count: int) -> Column:
    if len(column) != count:
        raise InputError(f"{name!r} has {len(column)} rows, but the frame has {count}.")
    return column


def _conform(name: str, new: Column, like: Column) -> Tensor:
    if new.scheme != like.scheme:
        raise InputError(f"The new rows of {name!r} have {new.scheme}, but it has {like.scheme}.")
    return new.read().to(like.device)
