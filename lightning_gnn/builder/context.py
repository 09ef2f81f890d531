"""What every step of one build works with."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

from tqdm import tqdm

from lightning_gnn.builder.options import Options
from lightning_gnn.builder.storage.scratch import Scratch
from lightning_gnn.distributed.hosts import Hosts

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class BuildContext:
    """The machines, the working memory and the options of one build."""

    hosts: Hosts
    scratch: Scratch
    options: Options

    def slices(self, count: int, row_bytes: int = 32) -> Iterator[slice]:
        """Cut `range(count)` into slices whose rows take about one chunk of memory."""
        size = max(self.options.chunk_bytes // max(row_bytes, 1), 1)
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def map_ahead(self, work: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """Like `map`, but on threads that run a few items ahead. `work` must not be collective."""
        items = iter(items)
        first = list(islice(items, 2))
        if len(first) < 2:  # a small table's one item does not repay starting a thread
            yield from map(work, first)
            return
        # Popped, so that the list does not keep two chunks in memory to the end.
        items = chain((first.pop(0) for _ in range(2)), items)
        pending: deque[Future[B]] = deque()
        with ThreadPoolExecutor(self.options.threads) as pool:
            for item in items:
                pending.append(pool.submit(work, item))
                if len(pending) > self.options.threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def progress_bar(self, description: str, total: int | None = None) -> Any:
        shown = self.options.progress and self.hosts.rank == 0
        disable = None if shown else True  # None: only on a terminal
        return tqdm(
            desc=description, total=total, unit=" rows", unit_scale=True, delay=2, disable=disable
        )
