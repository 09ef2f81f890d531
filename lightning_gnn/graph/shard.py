"""One machine's part of a spread dataset, and reading through it what the others hold."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.distributed.group import CooperativeGroup
from lightning_gnn.distributed.lookup import Lookup
from lightning_gnn.errors import InputError
from lightning_gnn.features.store import FeatureStore, Pending, start_read
from lightning_gnn.graph.window import window
from lightning_gnn.kernels.cpu.bits import chunks


class LocalReader:
    """Reads the arrays of a graph that is all on this machine. A `Shard` does so collectively."""

    is_local = True

    def read_rows(self, array: Any, ids: np.ndarray) -> np.ndarray:
        """`array[ids]` of one of the graph's arrays."""
        return np.asarray(array)[ids]

    def read_range(self, array: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
        """`array[start:stop]` of one of the graph's arrays."""
        return np.asarray(array)[start:stop]

    def own_rows(self, array: Any) -> tuple[int, int]:
        """The range of an array's rows that this machine holds."""
        return 0, len(array)

    def query(
        self, array: Any, places: np.ndarray, queries: np.ndarray, answer: Callable[..., Any]
    ) -> np.ndarray:
        """`answer(queries)`, with each row run on the machine that holds its place in `array`."""
        return answer(queries)

    def any_rank(self, flag: bool) -> bool:
        """Whether `flag` is true on any of the ranks that read together."""
        return flag


class Shard(LocalReader):
    """One machine's part of a spread dataset. In a cooperative run it reads the others' too."""

    is_local = False

    def __init__(self, machine: int, machines: int, folder: Path) -> None:
        self.machine, self.machines = machine, machines
        self.folder = folder
        self.ranks: list[int] = []  # the machine of each rank
        self._cuts: dict[int, tuple[int, np.ndarray]] = {}  # by an array's address
        self._lookup: Lookup | None = None

    def __str__(self) -> str:
        return f"{self.folder} is part {self.machine} of a dataset on {self.machines} machines"

    def place(self, name: str, rows: np.ndarray, cuts: Sequence[int]) -> np.ndarray:
        """An array as long as the whole, in which this machine's `rows` of a file are mapped."""
        whole = window(self.folder / name, rows, cuts[self.machine], cuts[-1])
        self._cuts[whole.ctypes.data] = zlib.crc32(name.encode()), np.array(cuts)
        return whole

    def connect(self, group: CooperativeGroup | None, ranks: Sequence[int] = ()) -> None:
        """Read through `group` from now on; with None, stop. `ranks` has each rank's machine."""
        if len(ranks):
            self.ranks = list(ranks)
        self._lookup = Lookup(group, ranks) if group else None

    def feature_store(self, array: Tensor) -> ShardRows:
        """A feature's `array`, as a store that refuses to read rows of other machines."""
        _, cuts = self._cuts[array.data_ptr()]
        return ShardRows(array, int(cuts[self.machine]), int(cuts[self.machine + 1]), self)

    def read_rows(self, array: Any, ids: np.ndarray) -> np.ndarray:
        queries = ids.astype(np.int64, copy=False)
        return self.query(array, ids, queries, np.asarray(array).__getitem__)

    def read_range(self, array: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
        start, stop, _ = slice(start, stop).indices(len(array))
        parts = (self.read_rows(array, start + part) for part in chunks(stop - start))
        return np.concatenate([np.asarray(array)[:0], *parts])

    def query(
        self, array: Any, places: np.ndarray, queries: np.ndarray, answer: Callable[..., Any]
    ) -> np.ndarray:
        if not len(array):
            return answer(queries)
        topic, cuts = self._cuts[np.asarray(array).ctypes.data]
        machines = np.searchsorted(cuts[1:-1], places, "right")
        return self._connected().query(topic, machines, queries, answer)

    def own_rows(self, array: Any) -> tuple[int, int]:
        if not len(array):
            return 0, 0
        _, cuts = self._cuts[np.asarray(array).ctypes.data]
        return int(cuts[self.machine]), int(cuts[self.machine + 1])

    def any_rank(self, flag: bool) -> bool:
        return self._connected().any_rank(flag)

    def _connected(self) -> Lookup:
        if not self._lookup:
            raise InputError(
                f"{self}, and this needs the others. Run a Trainer on all of them, with "
                'strategy="ddp_cooperative".'
            )
        return self._lookup


class ShardRows(FeatureStore):
    """A feature of which this machine has the rows [first, last). It refuses to read others."""

    def __init__(self, whole: Tensor, first: int, last: int, shard: Shard) -> None:
        super().__init__(whole.shape, whole.dtype)
        self.whole = whole
        self._first, self._last = first, last
        self._shard = shard

    def read(self, ids: Tensor) -> Tensor | Pending:
        return self.start(ids)

    def start(self, index: Tensor, allocate: Any = None) -> Pending:
        ids = index.cpu().numpy()
        if len(ids) and (ids.min() < self._first or ids.max() >= self._last):
            raise InputError(
                f"{self._shard}, and has only the rows {self._first:,} to {self._last - 1:,} of "
                "this feature. Read `batch.features`, and pass rows on with `block.inputs`."
            )
        return start_read(self.whole, index, allocate)

    def fetch(self, ids: np.ndarray) -> Tensor:
        """Collective. Read any rows, whichever machine holds them."""
        bits = self.whole.view(torch.int16) if self.dtype == torch.bfloat16 else self.whole
        return torch.from_numpy(self._shard.read_rows(bits, ids)).view(self.dtype)


LOCAL_READER = LocalReader()
