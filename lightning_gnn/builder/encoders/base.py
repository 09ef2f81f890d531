"""Table columns to stored arrays.

An encoder `observe`s every chunk, to find faults and to learn its dtype and shape; `absorb`s what
other machines have seen; is `finish`ed; and then `encode`s chunks, on several threads.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from lightning_gnn.builder.encoders.numbers import parse
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors


class Encoder(ABC):
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    is_borrowed = False  # whether `encode_like` has made a difference

    def __init__(self, columns: tuple[str, ...], row_errors: RowErrors) -> None:
        self.columns = columns
        self.row_errors = row_errors

    @property
    def blank(self) -> Any:
        """For a node that has no row."""
        return 0

    def observe(self, chunk: Chunk) -> None:
        self.encode(chunk)

    def absorb(self, other: Any) -> None:
        return

    def finish(self, place: str) -> None:
        """Called once all chunks have been observed, and found free of faults."""
        return

    @abstractmethod
    def encode(self, chunk: Chunk) -> np.ndarray: ...


class WeightEncoder(Encoder):
    dtype = np.dtype(np.float32)

    def encode(self, chunk: Chunk) -> np.ndarray:
        with np.errstate(over="ignore"):
            weights = parse(chunk.columns[self.columns[0]])[0].astype(self.dtype)
        bad = ~(np.isfinite(weights) & (weights >= 0))
        self.row_errors.add(
            chunk, self.columns[0], bad, "a bad weight", "Use finite numbers from 0."
        )
        return weights
