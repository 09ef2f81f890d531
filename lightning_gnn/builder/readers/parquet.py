"""Parquet."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from lightning_gnn.builder.readers.request import Columns, ReadRequest


def read(request: ReadRequest) -> Iterator[Columns]:
    # Buffered, so that a row group need not fit in memory.
    with pq.ParquetFile(request.file.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
        names, meta = request.match(parquet.schema_arrow.names), parquet.metadata
        groups = map(meta.row_group, range(meta.num_row_groups))
        # By values as well as stored bytes: a sparse feature compresses to almost nothing.
        row_bytes = 1
        for group in (group for group in groups if group.num_rows):
            columns = map(group.column, range(group.num_columns))
            size = sum(max(8 * c.num_values, c.total_uncompressed_size) for c in columns)
            row_bytes = max(row_bytes, size // group.num_rows)
        rows, wanted = max(request.chunk_bytes // row_bytes, 1), list(dict.fromkeys(names.values()))
        for batch in parquet.iter_batches(rows, columns=wanted, use_threads=False):
            yield {name: batch[own] for name, own in names.items()}
