"""The base class of encoders, and the encoder of edge weights."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from lightning_gnn.builder.encoders.numbers import parse
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors


class Encoder(ABC):
    """Turns some of a table's columns into one stored array.

    It is used in this order:

    1. `observe` sees every chunk, to find bad rows and to learn the dtype and the shape.
    2. `merge` takes in what the other machines' encoders have seen.
    3. `finish` decides on the encoding.
    4. `encode` converts chunks, on several threads.
    """

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    uses_encode_like = False  # whether `encode_like` has made a difference

    def __init__(self, columns: tuple[str, ...], row_errors: RowErrors) -> None:
        self.columns = columns
        self.row_errors = row_errors

    @property
    def fill_value(self) -> Any:
        """The value for a node that has no row."""
        return 0

    def observe(self, chunk: Chunk) -> None:
        self.encode(chunk)

    def merge(self, other: Any) -> None:
        return

    def finish(self, place: str) -> None:
        """Decide on the encoding, once all chunks have been observed without an error."""
        return

    @abstractmethod
    def encode(self, chunk: Chunk) -> np.ndarray: ...


class WeightEncoder(Encoder):
    dtype = np.dtype(np.float32)

    def encode(self, chunk: Chunk) -> np.ndarray:
        column = self.columns[0]
        with np.errstate(over="ignore"):
            values, _ = parse(chunk.columns[column])
            weights = values.astype(self.dtype)
        bad = ~(np.isfinite(weights) & (weights >= 0))
        self.row_errors.add(chunk, column, bad, "a bad weight", "Use finite numbers from 0.")
        return weights
