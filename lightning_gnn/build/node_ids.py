"""Numbering nodes: one type for their ids, a stable hash, and contiguous partitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.build.numbers import mask
from lightning_gnn.build.sources import Chunk, Faults, is_text
from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import stable_hash


@dataclass(frozen=True)
class Numbering:
    ids: Any  # Arrow array of original ids, by internal id
    hashes: np.ndarray  # of those ids
    partitions: list[int]


def read_ids(chunk: Chunk, column: str, faults: Faults) -> Any:
    """A chunk's ids as int64, uint64 or text."""
    array = chunk.columns[column]
    empty = mask(array.is_null(nan_is_null=True))
    faults.add(chunk, column, empty, "a null id", "Fill them in or remove those rows.")
    if empty.any():
        return pa.nulls(len(array), pa.int64())  # the build stops once the nulls are counted
    if not is_text(array.type) and not pa.types.is_integer(array.type):
        raise InputError(
            f"{chunk.file}: the id column {column!r} has the type {array.type}, for example "
            f"{array[0].as_py()!r}. Store ids as integers or text."
        )
    return narrow(array)


def narrow(ids: Any) -> Any:
    """Ids as integers if each one prints back as it was written, so that 007 stays text."""
    for kind in (pa.int64(), pa.uint64()):
        try:
            numbers = ids.cast(kind)
        except pa.ArrowInvalid:
            continue
        if not is_text(ids.type) or numbers.cast(ids.type).equals(ids):
            return numbers
    return ids


def join(parts: Sequence[Any]) -> Any:
    """Concatenate arrays of ids whose types may differ."""
    parts = [part for part in parts if len(part)]
    if len({part.type for part in parts}) > 1:
        return narrow(pa.concat_arrays([part.cast(pa.large_string()) for part in parts]))
    return pa.concat_arrays(parts) if parts else pa.array([], pa.int64())


def number_nodes(ids: Any, partitions: int, partitioner: str) -> Numbering:
    """Order distinct ids by partition, then by value: the order of rows and files is lost."""
    ids = ids.take(pc.sort_indices(ids))
    hashes = stable_hash(ids)
    if partitioner == "range":
        return Numbering(ids, hashes, [len(ids) * p // partitions for p in range(partitions + 1)])
    owners = (hashes % np.uint64(partitions)).astype(np.int64)
    order = np.argsort(owners, kind="stable")
    bounds = np.cumsum(np.bincount(owners, minlength=partitions)).tolist()
    return Numbering(ids.take(order), hashes[order], [0, *bounds])
