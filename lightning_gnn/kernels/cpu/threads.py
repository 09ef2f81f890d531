"""One kernel on several threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def split(work: Callable[[int, int], T], size: int, threads: int) -> list[T]:
    """`work(start, stop)` for equal parts of range(size), the first on the calling thread."""
    if threads < 2:
        return [work(0, size)]
    bounds = [size * i // threads for i in range(threads + 1)]
    with ThreadPoolExecutor(threads - 1) as executor:
        others = executor.map(work, bounds[1:-1], bounds[2:])
        return [work(0, bounds[1]), *others]
