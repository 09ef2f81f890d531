"""The machines of one build, and their collectives."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_gnn.distributed.messages import swap_bytes
from lightning_gnn.errors import InputError
from lightning_gnn.private_apis import group_sum, standalone_gloo_group

T = TypeVar("T")
# A machine may read for hours while the others wait. One that dies is noticed at once.
BUILD_TIMEOUT = timedelta(days=7)
_SUM_AT_ONCE = 1 << 20


class Hosts:
    """By default one machine, for which every collective is the identity.

    Each collective begins with a `gather`, so a machine that fails needs just one to tell all.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None) -> None:
        self.rank, self.size = rank, size
        self._group: Any = None
        if size > 1:
            self._group = standalone_gloo_group(store, rank, size, BUILD_TIMEOUT)

    def __enter__(self) -> Hosts:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.gather(None)  # or a failure after the last collective would reach nobody
        elif self._group:
            self._exchange(None, f"{error}" if isinstance(error, InputError) else repr(error))

    def gather(self, value: T) -> list[T]:
        """Every machine's value, by rank."""
        if self.size == 1:
            return [value]
        everyone = self._exchange(value, None)
        for rank, (_, failure) in enumerate(everyone):
            if failure:
                self._group = None
                raise InputError(f"The build failed on machine {rank}: {failure}")
        return [theirs for theirs, _ in everyone]

    def rounds(self, items: Iterable[T]) -> Iterator[T | None]:
        """`items`, and then None until every machine has come to the end of its own."""
        iterator = iter(items)
        while True:
            item = next(iterator, None)
            if not any(self.gather(item is not None)):
                return
            yield item

    def swap(self, rows: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Send `counts[r]` of `rows` to each machine r in turn. Returns those that arrive."""
        incoming = [theirs[self.rank] for theirs in self.gather(list(counts))]
        return rows if self.size == 1 else swap_bytes(self._group, rows, counts, incoming)

    def sum(self, numbers: np.ndarray) -> np.ndarray:
        """Sum a flat array over all machines, in place."""
        self.gather(None)
        if self.size > 1:
            for start in range(0, len(numbers), _SUM_AT_ONCE):
                group_sum(self._group, torch.from_numpy(numbers[start : start + _SUM_AT_ONCE]))
        return numbers

    def bounds(self, count: int) -> list[int]:
        """Where each machine's `count` items lie, when they are laid end to end."""
        return [0, *np.cumsum(self.gather(count)).tolist()]

    def _exchange(self, value: Any, failure: str | None) -> list[Any]:
        # Pickled as in torch's own collectives of objects: the peers are the user's machines.
        mine = np.frombuffer(pickle.dumps((value, failure)), np.uint8)
        ones = [1] * self.size
        try:
            sizes = swap_bytes(self._group, np.full(self.size, len(mine)), ones, ones).tolist()
            data = swap_bytes(self._group, np.tile(mine, self.size), [len(mine)] * self.size, sizes)
        except RuntimeError as error:
            self._group = None
            if failure:
                return []
            raise InputError(f"Another machine has left the build: {error}") from None
        return [pickle.loads(part.data) for part in np.split(data, np.cumsum(sizes)[:-1])]
