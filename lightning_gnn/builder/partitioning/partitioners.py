"""Giving each node a partition, and numbering the nodes by it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.encoders.numbers import parse
from lightning_gnn.builder.plugins import Partitioner
from lightning_gnn.builder.readers.dispatch import read_file
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.builder.sources.files import File
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors
from lightning_gnn.builder.tables.id_set import check_ids
from lightning_gnn.builder.tables.nodes import NodeBuilder
from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import stable_hash
from lightning_gnn.kernels.cpu.records import count_ids, distribute_numbers


def assign(name: str, nodes: NodeBuilder, context: BuildContext) -> np.ndarray:
    """Return each node's partition, in the order of the sorted ids. This is collective."""
    partitioner = context.options.partitioner
    count = context.options.partitions
    total = nodes.ids.count
    owners = context.scratch.zeros(total, np.int32)
    if partitioner == "range" and not nodes.spec.partition:
        for partition in range(count):
            owners[total * partition // count : total * (partition + 1) // count] = partition
        return owners
    if nodes.spec.partition:
        _from_column(nodes, owners, context)
    elif isinstance(partitioner, Path):
        _from_file(partitioner, name, nodes, owners, context)
    # So far, `owners` holds the partition plus one, and 0 for a node that has none.
    for part, ids in nodes.ids.parts():
        if isinstance(partitioner, Partitioner) and not nodes.spec.partition:
            owners[part] = _from_class(partitioner, name, ids, count)
        else:
            by_hash = stable_hash(ids) % np.uint64(count) if count > 1 else np.zeros(len(ids))
            owners[part] = np.where(owners[part], owners[part] - 1, by_hash.astype(np.int32))
    return owners


def renumber(nodes: NodeBuilder, owners: np.ndarray, count: int, context: BuildContext) -> None:
    """Number the nodes by partition, keeping their order within each."""
    sizes = np.zeros(count, np.int64)
    count_ids(owners, sizes)
    nodes.partitions = [0, *np.cumsum(sizes).tolist()]
    if count > 1:
        order = context.scratch.zeros(len(owners), np.int64)
        distribute_numbers(owners, np.array(nodes.partitions), order)
        nodes.ids.reorder(order)


def save_assignment(path: Path, nodes: dict[str, NodeBuilder]) -> None:
    schema = pa.schema({"type": pa.string(), "id": pa.large_string(), "partition": pa.int32()})
    with pq.ParquetWriter(path, schema) as out:
        for name, node in nodes.items():
            for part, ids in node.ids.parts():
                numbers = np.arange(part.start, part.stop)
                owners = np.searchsorted(node.partitions[1:], numbers, "right").astype(np.int32)
                columns = [pa.repeat(name, len(ids)), ids.cast(pa.large_string()), pa.array(owners)]
                out.write_table(pa.table(columns, schema=schema))


def _from_column(nodes: NodeBuilder, owners: np.ndarray, context: BuildContext) -> None:
    table = nodes.table
    column = str(nodes.spec.partition)
    for chunk in table.chunks("Partitioning", [nodes.spec.id, column]):
        partitions = _read_partitions(chunk, column, table.row_errors, context)
        owners[table.find(chunk)[0]] = 1 + partitions
    table.check()
    context.hosts.sum(owners)


def _from_file(
    path: Path, name: str, nodes: NodeBuilder, owners: np.ndarray, context: BuildContext
) -> None:
    row_errors = RowErrors()
    for chunk in _read_assignment(path, context):
        check_ids(chunk, "id", row_errors)
        partitions = _read_partitions(chunk, "partition", row_errors, context)
        row_errors.check("partitioner")
        of_type = pc.equal(chunk.columns["type"].cast(pa.string()), name).fill_null(False)
        numbers = nodes.ids.find(chunk.columns["id"].filter(of_type))
        partitions = partitions[of_type.to_numpy(zero_copy_only=False)]
        is_known = numbers >= 0
        owners[numbers[is_known]] = 1 + partitions[is_known]
    for part, ids in nodes.ids.parts():
        missing = np.flatnonzero(owners[part] == 0)
        if len(missing):
            example = ids[missing[0]].as_py()
            raise InputError(
                f"partitioner: {path} lacks {len(owners) - np.count_nonzero(owners):,} node(s) of "
                f"type {name!r}, such as {example!r}. Make it again from the same tables."
            )


def _read_assignment(path: Path, context: BuildContext) -> Iterator[Chunk]:
    names = ("type", "id", "partition")
    request = ReadRequest(
        TableSpec(place="partitioner"), File(str(path)), names, context.options.chunk_bytes
    )
    row = 0
    for columns in read_file(request):
        size = len(columns["id"])
        yield Chunk(str(path), row, row, columns, size)
        row += size


def _read_partitions(
    chunk: Chunk, column: str, row_errors: RowErrors, context: BuildContext
) -> np.ndarray:
    values, _ = parse(chunk.columns[column])
    count = context.options.partitions
    good = (values >= 0) & (values < count) & (np.floor(values) == values)
    fix = "Number them from 0, and set `partitions` to how many there are."
    row_errors.add(chunk, column, ~good, f"none of the {count} partition(s)", fix)
    return np.where(good, values, 0).astype(np.int32)


def _from_class(partitioner: Partitioner, name: str, ids: Any, count: int) -> np.ndarray:
    owners = np.asarray(partitioner.assign(name, ids.to_numpy(zero_copy_only=False), count))
    well_formed = owners.shape == (len(ids),) and owners.dtype.kind in "iub"
    if not well_formed or owners.min() < 0 or owners.max() >= count:
        raise InputError(
            f"{type(partitioner).__name__}.assign gave {owners!r:.80}. Give an integer from 0 to "
            f"{count - 1} for each of the {len(ids):,} ids, or change `partitions`."
        )
    return owners
