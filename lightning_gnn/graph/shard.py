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
    """A graph that is all here."""

    def read(self, array: Any, ids: np.ndarray) -> np.ndarray:
        """`array[ids]` of one of the graph's arrays. Collective on a spread dataset, as are all."""
        return np.asarray(array)[ids]

    def span(self, array: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
        """`array[start:stop]`."""
        return np.asarray(array)[start:stop]

    def ask(
        self, array: Any, places: np.ndarray, questions: np.ndarray, answer: Callable[..., Any]
    ) -> np.ndarray:
        """`answer(questions)`, each row on the machine that holds that place of `array`."""
        return answer(questions)

    def anyone(self, wants: bool) -> bool:
        return wants


class Shard(LocalReader):
    """It can read other machines' rows while it is connected to a cooperative run."""

    def __init__(self, machine: int, machines: int, folder: Path) -> None:
        self.machine, self.machines, self.folder = machine, machines, folder
        self.ranks: list[int] = []  # the machine of each rank
        self._cuts: dict[int, tuple[int, np.ndarray]] = {}  # by an array's address
        self._lookup: Lookup | None = None

    def __str__(self) -> str:
        return f"{self.folder} is part {self.machine} of a dataset on {self.machines} machines"

    def place(self, name: str, rows: np.ndarray, cuts: Sequence[int]) -> np.ndarray:
        """A window on this machine's `rows` of a file."""
        whole = window(self.folder / name, rows, cuts[self.machine], cuts[-1])
        self._cuts[whole.ctypes.data] = zlib.crc32(name.encode()), np.array(cuts)
        return whole

    def connect(self, group: CooperativeGroup | None, ranks: Sequence[int] = ()) -> None:
        self.ranks = list(ranks) or self.ranks
        self._lookup = Lookup(group, ranks) if group else None

    def held(self, array: Tensor) -> ShardRows:
        first, last = self._cuts[array.data_ptr()][1][self.machine :][:2].tolist()
        return ShardRows(array, first, last, self)

    def read(self, array: Any, ids: np.ndarray) -> np.ndarray:
        return self.ask(array, ids, ids.astype(np.int64, copy=False), np.asarray(array).__getitem__)

    def span(self, array: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
        start, stop, _ = slice(start, stop).indices(len(array))
        parts = (self.read(array, start + part) for part in chunks(stop - start))
        return np.concatenate([np.asarray(array)[:0], *parts])

    def ask(
        self, array: Any, places: np.ndarray, questions: np.ndarray, answer: Callable[..., Any]
    ) -> np.ndarray:
        if not len(array):
            return answer(questions)
        topic, cuts = self._cuts[np.asarray(array).ctypes.data]
        machines = np.searchsorted(cuts[1:-1], places, "right")
        return self._connected().ask(topic, machines, questions, answer)

    def anyone(self, wants: bool) -> bool:
        return self._connected().anyone(wants)

    def _connected(self) -> Lookup:
        if not self._lookup:
            raise InputError(
                f"{self}, and this needs the others. Run a Trainer on all of them, with "
                'strategy="ddp_cooperative".'
            )
        return self._lookup


class ShardRows(FeatureStore):
    """A feature of which this machine has the rows [first, last). It refuses to read others."""

    def __init__(self, whole: Tensor, first: int, last: int, part: Shard) -> None:
        super().__init__(whole.shape, whole.dtype)
        self.whole, self._first, self._last, self._part = whole, first, last, part

    def read(self, ids: Tensor) -> Tensor | Pending:
        return self.start(ids)

    def start(self, index: Tensor, allocate: Any = None) -> Pending:
        ids = index.cpu().numpy()
        if len(ids) and (ids.min() < self._first or ids.max() >= self._last):
            raise InputError(
                f"{self._part}, and has only the rows {self._first:,} to {self._last - 1:,} of "
                "this feature. Read `batch.features`, and pass rows on with `block.inputs`."
            )
        return start_read(self.whole, index, allocate)

    def fetch(self, ids: np.ndarray) -> Tensor:
        """Collective. Any rows."""
        bits = self.whole.view(torch.int16) if self.dtype == torch.bfloat16 else self.whole
        return torch.from_numpy(self._part.read(bits, ids)).view(self.dtype)


LOCAL_READER = LocalReader()
