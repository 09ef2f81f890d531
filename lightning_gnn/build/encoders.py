"""Table columns to stored arrays.

An encoder sees a table twice. It `observe`s every chunk, to find faults and to learn its dtype and
shape; `finish` settles those; then it `encode`s every chunk. So no table need fit in memory.
"""

from abc import ABC, abstractmethod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from lightning_gnn.build.numbers import NumberColumn, parse
from lightning_gnn.build.sources import Chunk, Faults, is_text
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import FeatureSchema
from lightning_gnn.graph.splits import NO_SPLIT

_SPLIT_CODES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}
_EXACT_IN_FLOAT32 = 2**24


class Encoder(ABC):
    dtype: np.dtype
    shape: tuple[int, ...] = ()

    def __init__(self, columns: tuple[str, ...], faults: Faults) -> None:
        self.columns = columns
        self.faults = faults

    def observe(self, chunk: Chunk) -> None:
        self.encode(chunk)

    def finish(self, place: str) -> None:
        """Called once all chunks have been observed, and found free of faults."""
        return

    @abstractmethod
    def encode(self, chunk: Chunk) -> np.ndarray: ...


class FeatureEncoder(Encoder):
    """Joins columns into one matrix, and never rounds an integer unless `dtype` asks for it."""

    def __init__(
        self, name: str, columns: tuple[str, ...], dtype: str | None, faults: Faults
    ) -> None:
        super().__init__(columns, faults)
        self._name = name
        self._cast = dtype
        self._parts = [NumberColumn(column, faults) for column in columns]
        self._ranges: dict[str, np.ndarray] = {}  # for int8: each number's least and greatest
        self._stored = ""
        self.scale: np.ndarray | None = None  # for int8: factors over offsets

    @property
    def schema(self) -> FeatureSchema:
        return FeatureSchema(self.shape, self._stored or self.dtype.name, self.columns)

    def observe(self, chunk: Chunk) -> None:
        for part in self._parts:
            values = part.read(chunk)
            if self._cast == "int8" and values.size:
                known = self._ranges.get(part.name, values[:0])
                values = (
                    np.concatenate([known, values])
                    if known.shape[1:] == values.shape[1:]
                    else values
                )
                self._ranges[part.name] = np.stack([values.min(0), values.max(0)]).astype(float)

    def finish(self, place: str) -> None:
        self.shape = (sum(part.width or 1 for part in self._parts),)
        low, high = min(p.low for p in self._parts), max(p.high for p in self._parts)
        inexact = [p for p in self._parts if p.is_integer and _extent(p) > _EXACT_IN_FLOAT32]
        # "x" goes into a model, so it is floating wherever that loses nothing or was asked for.
        floating = self._name == "x" and (self._cast or not inexact)
        if all(p.is_integer for p in self._parts) and not floating and (low >= 0 or high < 2**63):
            self.dtype = np.dtype(np.int64 if high < 2**63 else np.uint64)
            return
        if inexact and not self._cast:
            raise InputError(
                f"{place}: column {inexact[0].name!r} has integers as large as "
                f"{_extent(inexact[0])}, which the float32 feature {self._name!r} would round. "
                "Make it a feature of its own, or ask for the cast with `dtype`."
            )
        self._stored = self._cast or "float32"
        self.dtype = np.dtype(np.int16 if self._stored == "bfloat16" else self._stored)  # its bits
        widened = torch.float32 if self._stored == "int8" else getattr(torch, self._stored)
        for part in self._parts:
            if _extent(part) > torch.finfo(widened).max:
                raise InputError(
                    f"{place}: column {part.name!r} has values as large as {_extent(part)}, which "
                    f"overflow {self._stored}. Scale them, or choose a wider `dtype`."
                )
        if self._stored == "int8":
            ranges = [self._ranges.get(p.name, np.zeros((2, p.width or 1))) for p in self._parts]
            least, greatest = np.concatenate(ranges, axis=1)
            self.scale = np.stack([(greatest - least) / 254, (greatest + least) / 2]).astype("f4")

    def encode(self, chunk: Chunk) -> np.ndarray:
        kind = {"int8": np.float64, "bfloat16": np.float32}.get(self._stored, self.dtype)
        parts = [part.read(chunk).astype(kind, copy=False) for part in self._parts]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if self._stored == "bfloat16":
            return torch.tensor(rows).bfloat16().view(torch.int16).numpy()
        return rows if self.scale is None else self.quantize(rows)

    def quantize(self, rows: np.ndarray) -> np.ndarray:
        assert self.scale is not None
        factor, offset = self.scale
        return (
            np.rint((rows - offset) / np.where(factor, factor, 1)).clip(-127, 127).astype(np.int8)
        )


def _extent(column: NumberColumn) -> float:
    return max(column.high, -column.low)


class WeightEncoder(Encoder):
    dtype = np.dtype(np.float32)

    def encode(self, chunk: Chunk) -> np.ndarray:
        with np.errstate(over="ignore"):
            weights = parse(chunk.columns[self.columns[0]])[0].astype(self.dtype)
        bad = ~(np.isfinite(weights) & (weights >= 0))
        self.faults.add(chunk, self.columns[0], bad, "a bad weight", "Use finite numbers from 0.")
        return weights


class TimeEncoder(Encoder):
    """Whole numbers stay as they are. Dates and timestamps become microseconds since 1970."""

    dtype = np.dtype(np.int64)

    def encode(self, chunk: Chunk) -> np.ndarray:
        name = self.columns[0]
        array = chunk.columns[name]
        if is_text(array.type) and parse(array)[1].any():
            array = _timestamps(array)
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            array = array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        times = parse(array)[0]
        bad = ~(np.abs(times) < 2**63) | (np.floor(times) != times)
        fix = "Use whole numbers throughout, or ISO 8601 dates such as 2024-05-31T12:00:00."
        self.faults.add(chunk, name, bad, "a missing or unreadable time", fix)
        return np.where(bad, 0, times).astype(self.dtype)


def _timestamps(text: pa.Array) -> pa.Array:
    """ISO 8601 text as timestamps; unchanged if it is not that, for the caller to report."""
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return text


class SplitEncoder(Encoder):
    """A position in SPLITS, or NO_SPLIT for an empty cell."""

    dtype = np.dtype(np.uint8)

    def encode(self, chunk: Chunk) -> np.ndarray:
        array = chunk.columns[self.columns[0]]
        codes = np.full(chunk.size, NO_SPLIT, self.dtype)
        if is_text(array.type):
            found = pc.index_in(pc.utf8_lower(array), pa.array(list(_SPLIT_CODES), array.type))
            codes[:] = np.array([*_SPLIT_CODES.values(), NO_SPLIT])[found.fill_null(-1).to_numpy()]
        bad = (codes == NO_SPLIT) & ~array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        fix = "Use train, val or test, or leave the cell empty."
        self.faults.add(chunk, self.columns[0], bad, "an unknown split", fix)
        return codes
