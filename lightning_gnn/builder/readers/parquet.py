"""Reading Parquet files."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from lightning_gnn.builder import limits
from lightning_gnn.builder.readers.request import Columns, ReadRequest
from lightning_gnn.errors import size_text


def read(request: ReadRequest) -> Iterator[Columns]:
    # Buffered, so that a row group need not fit in memory.
    with pq.ParquetFile(request.file.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
        if request.is_part and not parquet.metadata.num_rows:
            return  # an empty part may lack the columns too
        names = request.match(parquet.schema_arrow.names)
        batch_rows = max(request.chunk_bytes // _row_bytes(parquet.metadata), 1)
        wanted = list(dict.fromkeys(names.values()))
        _check_cell_sizes(request, parquet.metadata, set(wanted))
        for batch in parquet.iter_batches(batch_rows, columns=wanted, use_threads=False):
            yield {name: batch[name_in_file] for name, name_in_file in names.items()}


def _check_cell_sizes(request: ReadRequest, metadata: pq.FileMetaData, wanted: set[str]) -> None:
    """Refuse huge cells by the footer, since they compress to almost nothing."""
    for i in range(metadata.num_row_groups):
        group = metadata.row_group(i)
        for j in range(group.num_columns):
            column = group.column(j)
            name = column.path_in_schema.partition(".list.")[0]
            if name not in wanted or not group.num_rows:
                continue
            request.check_list_length(name, column.num_values // group.num_rows)
            if column.total_uncompressed_size // group.num_rows > limits.RECORD_BYTES:
                raise request.error(
                    f"column {name!r} of {request.file} has a cell that is over the limit of "
                    f"{size_text(limits.RECORD_BYTES)}. Give each node or edge a row of its own."
                )


def _row_bytes(metadata: pq.FileMetaData) -> int:
    """Estimate the size of a decoded row, in the row group where it is largest."""
    row_bytes = 1
    for i in range(metadata.num_row_groups):
        group = metadata.row_group(i)
        if group.num_rows:
            columns = [group.column(j) for j in range(group.num_columns)]
            # By values as well as stored bytes: a sparse feature compresses to almost nothing.
            size = sum(max(8 * c.num_values, c.total_uncompressed_size) for c in columns)
            row_bytes = max(row_bytes, size // group.num_rows)
    return row_bytes
