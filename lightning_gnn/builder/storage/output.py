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
from lightning_gnn.builder.readers.arrays import map_array
from lightning_gnn.builder.storage.scratch import Spill
from lightning_gnn.builder.storage.sorter import Fields, Kinds
from lightning_gnn.graph.schema import SPLITS
from lightning_gnn.kernels.buffers import HUGE_PAGE


@dataclass(frozen=True)
class Folder:
    """Machines that share the folder each write their rows of one file. Machines that are `apart`
    each write a file with only their rows.
    """

    root: Path
    context: BuildContext
    apart: bool
    name: str = ""
    cuts: dict[str, list[int]] = field(default_factory=dict)  # by file, each machine's rows

    def __truediv__(self, name: str) -> Folder:
        (self.root / self.name / name).mkdir(parents=True, exist_ok=True)
        return replace(self, name=f"{self.name}{name}/")

    @property
    def writes_copies(self) -> bool:
        """Whether this machine writes the files that every machine has whole."""
        return self.apart or not self.context.hosts.rank

    def path(self, file: str) -> Path:
        return self.root / self.name / file

    def save(self, name: str, array: np.ndarray) -> None:
        """An array that every machine has."""
        if self.writes_copies:
            with self.path(f"{name}.npy").open("wb") as file:
                file.write(npy_header(array.dtype, array.shape))
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def write(
        self, kinds: Kinds, parts: Iterable[Fields], bounds: Sequence[int]
    ) -> tuple[Fields, dict[str, int]]:
        """Collective. This machine's rows of several arrays, in order. Returns those rows, mapped,
        and the size of each split if one array is "split", which is stored as lists of ids.
        """
        files = {n: _Rows(self, n, *kind, bounds) for n, kind in kinds.items() if n != "split"}
        codes = Spill(self.context.scratch, np.uint8)
        for fields in parts:
            for name, file in files.items():
                file.append(fields[name])
            if "split" in kinds:
                codes.append(fields["split"])
        for file in files.values():
            file.close()
        self.context.hosts.gather(None)  # a shared file is whole only once all have written
        rows = {name: file.mapped() for name, file in files.items()}
        if "split" not in kinds:
            return rows, {}
        return rows | {"split": codes.read()}, self._splits(codes.read(), bounds)

    def _splits(self, codes: np.ndarray, bounds: Sequence[int]) -> dict[str, int]:
        context, sizes, first = self.context, {}, bounds[self.context.hosts.rank]
        for code, name in enumerate(SPLITS):
            count = sum(
                int(np.count_nonzero(codes[part] == code)) for part in context.slices(len(codes))
            )
            file = _Rows(self, name, np.dtype(np.int64), (), cuts := context.hosts.bounds(count))
            for part in context.slices(len(codes)):
                file.append(first + part.start + np.flatnonzero(codes[part] == code))
            file.close()
            sizes[name] = cuts[-1]
        return sizes


class _Rows:
    def __init__(
        self,
        folder: Folder,
        name: str,
        dtype: np.dtype,
        shape: tuple[int, ...],
        bounds: Sequence[int],
    ) -> None:
        first, last = bounds[folder.context.hosts.rank : folder.context.hosts.rank + 2]
        self._path, self._dtype = folder.path(f"{name}.npy"), dtype
        self._mine = slice(0, last - first) if folder.apart else slice(first, last)
        header = npy_header(dtype, (last - first if folder.apart else bounds[-1], *shape))
        if folder.apart:
            folder.cuts[f"{folder.name}{name}.npy"] = list(bounds)
        if folder.writes_copies:
            self._write(memoryview(header), 0)
        self._at = len(header) + self._mine.start * dtype.itemsize * math.prod(shape)
        self._waiting = bytearray()

    def append(self, rows: np.ndarray) -> None:
        """Only whole huge pages are written, as the page cache then holds them as such."""
        self._waiting += np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        self._flush(len(self._waiting) - (self._at + len(self._waiting)) % HUGE_PAGE)

    def close(self) -> None:
        self._flush(len(self._waiting))

    def mapped(self) -> np.ndarray:
        return map_array(self._path, self._path, check_width=False)[self._mine]

    def _flush(self, count: int) -> None:
        if count > 0:
            self._write(memoryview(self._waiting)[:count], self._at)
            self._waiting, self._at = self._waiting[count:], self._at + count

    def _write(self, data: memoryview, at: int) -> None:
        # Opened each time: on a network disk, closing is what shows the rows to other machines.
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(at)
            file.write(data)


def npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(out := io.BytesIO(), header)
    return out.getvalue()
