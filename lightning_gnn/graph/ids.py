"""The map between a user's node ids and the graph's dense ones."""

from __future__ import annotations

import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from lightning_gnn.kernels.cpu.rng import hash_numbers, hash_strings


class IdMap:
    """Original ids by internal id, held as the bytes of a Parquet file and decoded on demand.

    With no bytes, the ids are 0 to count - 1.
    """

    def __init__(self, count: int, parquet: np.ndarray | None = None) -> None:
        self.count = count
        self.parquet = np.empty(0, np.uint8) if parquet is None else parquet

    def __reduce__(self) -> tuple[Any, ...]:
        return IdMap, (self.count, self.parquet)

    @cached_property
    def digest(self) -> str:
        """Equal digests mean the same ids in the same order."""
        return f"{self.count}:{hashlib.sha256(self.parquet.data).hexdigest()}"

    @cached_property
    def hashes(self) -> np.ndarray:
        """The stable hash of each original id."""
        return stable_hash(self._values) if len(self.parquet) else hash_numbers(self.count)

    def original(self, internal: np.ndarray) -> np.ndarray:
        """The original ids, as integers or `str` objects. `internal` must be in range."""
        if not len(self.parquet):
            return internal
        return self._values.take(internal).to_numpy(zero_copy_only=False, writable=True)

    def internal(self, original: list[Any] | np.ndarray) -> np.ndarray:
        """Internal ids, -1 where unknown. 7, "7" and, unless it is an id itself, 7.0 are one."""
        import pyarrow as pa

        from lightning_gnn.graph.float_ids import as_integer_ids, is_fraction  # loads pyarrow

        if isinstance(original, np.ndarray) and original.dtype.kind in "iu":
            return find_ids(pa.array(original), self._values)
        text = pa.array(map(str, original), pa.large_string())
        found = find_ids(text, self._values)
        unknown = found < 0
        if not unknown.any():
            return found
        if not pa.types.is_integer(self._values.type) and is_fraction(self._values).any():
            return found  # among ids such as 7.5, 7.0 is not 7
        # By their own type, which tells how large an exact one can be.
        is_float_array = isinstance(original, np.ndarray) and original.dtype.kind == "f"
        floats = pa.array(original) if is_float_array else text
        found[unknown] = find_ids(as_integer_ids(floats.filter(unknown)), self._values)
        return found

    @cached_property
    def _values(self) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not len(self.parquet):
            return pa.array(np.arange(self.count))
        return pq.ParquetFile(pa.BufferReader(self.parquet.data)).read()["id"].combine_chunks()


def stable_hash(ids: Any) -> np.ndarray:
    """Hash ids as text, so that 7 hashes alike in an integer column and among text ids."""
    import pyarrow as pa

    return hash_strings(*text_buffers(ids.cast(pa.large_string())))


def text_buffers(text: Any) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and bytes of an Arrow array of large strings."""
    if not len(text):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int64, text.offset + len(text) + 1)[text.offset :]
    return bounds, np.frombuffer(data or b"", np.uint8)


def contains_any(text: Any, characters: bytes) -> bool:
    """Whether an Arrow array of strings may have one of these bytes. Far faster than a pattern."""
    import pyarrow as pa

    bounds, data = text_buffers(text.cast(pa.large_string()))
    raw = data[bounds[0] : bounds[-1]].tobytes()
    return any(character in raw for character in characters)


def find_ids(wanted: Any, known: Any) -> np.ndarray:
    """The position of each of one Arrow array's ids in another, -1 where it is absent."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if wanted.type != known.type:
        # Text is the only type that holds every id exactly.
        wanted, known = wanted.cast(pa.large_string()), known.cast(pa.large_string())
    found = pc.index_in(wanted, value_set=known).fill_null(-1)
    return found.to_numpy(zero_copy_only=False).astype(np.int64)
