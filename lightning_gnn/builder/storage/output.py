"""Writing a build's arrays, by one machine or by several."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.storage.scratch import Spill
from lightning_gnn.builder.storage.sorter import Fields, FieldTypes
from lightning_gnn.graph.file_maps import map_read_only
from lightning_gnn.graph.schema import SPLITS
from lightning_gnn.kernels.buffers import HUGE_PAGE


@dataclass(frozen=True)
class Folder:
    """A folder of the build. `folder / name` makes a subfolder.

    Machines that share the folder each write their rows into one common file. If it `is_private`,
    each machine has its own copy of the folder, and writes files with only its rows.
    """

    root: Path
    context: BuildContext
    is_private: bool
    name: str = ""
    row_bounds: dict[str, list[int]] = field(default_factory=dict)  # by file, each machine's rows
    # The ways in which the arrays differ from those that release 0.1.0 made of the same sources.
    # They go into the fingerprint, and must be the same on every machine.
    corrections: set[str] = field(default_factory=set)

    def __truediv__(self, name: str) -> Folder:
        (self.root / self.name / name).mkdir(parents=True, exist_ok=True)
        return replace(self, name=f"{self.name}{name}/")

    @property
    def writes_copies(self) -> bool:
        """Whether this machine writes the files that every machine has whole."""
        return self.is_private or self.context.hosts.rank == 0

    def path(self, file: str) -> Path:
        return self.root / self.name / file

    def clear(self) -> None:
        """Remove the folder's arrays, so that they can be written anew. This is collective."""
        self.context.hosts.gather(None)
        if self.writes_copies:
            for path in (self.root / self.name).glob("*.npy"):
                path.unlink()
        self.context.hosts.gather(None)

    def save(self, name: str, array: np.ndarray) -> None:
        """Write an array of which every machine has a whole copy."""
        if self.writes_copies:
            with self.path(f"{name}.npy").open("wb") as file:
                file.write(npy_header(array.dtype, array.shape))
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def write(
        self, field_types: FieldTypes, parts: Iterable[Fields], bounds: Sequence[int]
    ) -> tuple[Fields, dict[str, int]]:
        """Write this machine's rows of several arrays, which `parts` gives in order.

        Returns those rows, memory-mapped, and the size of each split. The field "split" is stored
        as a list of ids for each split. This is collective.
        """
        files = {
            name: _Rows(self, name, dtype, shape, bounds)
            for name, (dtype, shape) in field_types.items()
            if name != "split"
        }
        codes = Spill(self.context.scratch, np.uint8)
        for fields in parts:
            for name, file in files.items():
                file.append(fields[name])
            if "split" in field_types:
                codes.append(fields["split"])
        for file in files.values():
            file.close()
        self.context.hosts.gather(None)  # a shared file is whole only once all have written
        rows = {name: file.mapped() for name, file in files.items()}
        if "split" not in field_types:
            return rows, {}
        rows["split"] = codes.read()
        return rows, self._write_splits(codes.read(), bounds)

    def _write_splits(self, codes: np.ndarray, bounds: Sequence[int]) -> dict[str, int]:
        context = self.context
        first = bounds[context.hosts.rank]
        sizes = {}
        for code, name in enumerate(SPLITS):
            count = 0
            for part in context.slices(len(codes)):
                count += int(np.count_nonzero(codes[part] == code))
            split_bounds = context.hosts.bounds(count)
            file = _Rows(self, name, np.dtype(np.int64), (), split_bounds)
            for part in context.slices(len(codes)):
                file.append(first + part.start + np.flatnonzero(codes[part] == code))
            file.close()
            sizes[name] = split_bounds[-1]
        return sizes


class _Rows:
    """Writes this machine's rows of one `.npy` file. `bounds` delimits each machine's rows."""

    def __init__(
        self,
        folder: Folder,
        name: str,
        dtype: np.dtype,
        shape: tuple[int, ...],
        bounds: Sequence[int],
    ) -> None:
        rank = folder.context.hosts.rank
        first, last = bounds[rank], bounds[rank + 1]
        self._path = folder.path(f"{name}.npy")
        self._dtype = dtype
        if folder.is_private:
            num_rows = last - first
            self._own_rows = slice(0, num_rows)
            folder.row_bounds[f"{folder.name}{name}.npy"] = list(bounds)
        else:
            num_rows = bounds[-1]
            self._own_rows = slice(first, last)
        header = npy_header(dtype, (num_rows, *shape))
        if folder.writes_copies:
            self._write(memoryview(header), 0)
        self._shape = (num_rows, *shape)
        self._header_bytes = len(header)
        self._offset = len(header) + self._own_rows.start * dtype.itemsize * math.prod(shape)
        self._buffer = bytearray()

    def append(self, rows: np.ndarray) -> None:
        """Buffer the rows. Only whole huge pages are written, so the page cache keeps them huge."""
        self._buffer += np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        past_last_page = (self._offset + len(self._buffer)) % HUGE_PAGE
        self._flush(len(self._buffer) - past_last_page)

    def close(self) -> None:
        self._flush(len(self._buffer))

    def mapped(self) -> np.ndarray:
        data = map_read_only(self._path)
        return np.ndarray(self._shape, self._dtype, data, self._header_bytes)[self._own_rows]

    def _flush(self, count: int) -> None:
        if count > 0:
            self._write(memoryview(self._buffer)[:count], self._offset)
            self._buffer = self._buffer[count:]
            self._offset += count

    def _write(self, data: memoryview, at: int) -> None:
        # Opened each time: on a network disk, closing is what shows the rows to other machines.
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(at)
            file.write(data)


def npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    out = io.BytesIO()
    np.lib.format.write_array_header_1_0(out, header)
    return out.getvalue()
