"""A table's rows on this machine: decoded once, and then read as often as need be."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.options import Reading
from lightning_gnn.builder.readers.arrays import map_array
from lightning_gnn.builder.readers.dispatch import read_file
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.builder.spec.fields import ROW_NUMBER, TableSpec
from lightning_gnn.builder.tables.chunks import Chunk, from_numpy, is_list, is_text
from lightning_gnn.builder.tables.id_set import narrow
from lightning_gnn.errors import InputError


class _Decoded(NamedTuple):
    path: Path
    parts: list[tuple[int, int]]  # each one's bytes and rows
    lists: set[str]  # the columns that hold any


class Spool:
    """`load_all` must fill it first. Columns that are only `ids` become integers if they can."""

    def __init__(
        self,
        spec: TableSpec,
        columns: Sequence[str],
        ids: set[str],
        reading: Reading,
        context: BuildContext,
    ) -> None:
        self.spec, self.reading, self.num_rows = spec, reading, 0
        self._context, self._ids = context, ids
        self._columns = tuple(c for c in dict.fromkeys(columns) if c and c not in spec.arrays)
        self._arrays = {name: map_array(file.path, file) for name, file in spec.arrays.items()}
        self._decoded: dict[int, _Decoded] = {}
        self._firsts: list[int] = []
        self._lists: set[str] = set()
        if spec.files and not self._columns:
            raise InputError(f"{spec.place} takes no column from its `files`. Remove that key.")

    def decode(self, number: int, bar: Any, stop: threading.Event) -> None:
        file, size = self.spec.files[number], self._context.options.chunk_bytes
        with tempfile.NamedTemporaryFile(dir=self._context.scratch.folder, delete=False) as out:
            decoded = _Decoded(Path(out.name), [], set())
            for columns in read_file(ReadRequest(self.spec, file, self._columns, size)):
                if stop.is_set():
                    return
                for name in self._ids & columns.keys():
                    columns[name] = narrow(a) if is_text((a := columns[name]).type) else a
                batch, start = pa.record_batch(columns), out.tell()
                with pa.ipc.new_stream(pa.PythonFile(out.file, "w"), batch.schema) as writer:
                    writer.write_batch(batch)
                decoded.parts.append((out.tell() - start, batch.num_rows))
                decoded.lists.update(name for name, a in columns.items() if is_list(a.type))
                bar.update(batch.num_rows)
        self._decoded[number] = decoded

    def settle(self) -> None:
        """Collective. Number the rows through all files."""
        mine = {n: (sum(rows for _, rows in d.parts), d.lists) for n, d in self._decoded.items()}
        files = {
            n: found for theirs in self._context.hosts.gather(mine) for n, found in theirs.items()
        }
        self._firsts = [0, *np.cumsum([files[n][0] for n in sorted(files)]).tolist()]
        self._lists = {name for _, lists in files.values() for name in lists}
        counts = {"`files`": self._firsts[-1]} if self.spec.files else {}
        counts |= {} if self.spec.count is None else {"`count`": self.spec.count}
        counts |= {name: len(array) for name, array in self._arrays.items()}
        if len(set(counts.values())) > 1:
            sizes = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
            raise InputError(
                f"{self.spec.place}: the numbers of rows differ: {sizes}. An array needs a row for "
                "each of the table's, in the same order."
            )
        self.num_rows = max(counts.values(), default=0)

    def chunks(self, columns: Sequence[str], row_bytes: int = 0) -> Iterator[Chunk]:
        """`row_bytes` is what the caller will make of each row."""
        arrays = {name: self._arrays[name] for name in columns if name in self._arrays}
        row_bytes = max(row_bytes, 16, sum(array[:1].nbytes for array in arrays.values()))
        most = max(2 * self._context.options.chunk_bytes // row_bytes, 1)
        most = min(most, self.reading.batch_size or most)
        for part in self._parts([name for name in columns if name in self._columns]):
            for start in range(0, part.size, most):
                size, first = min(most, part.size - start), part.table_row + start
                found = {name: array.slice(start, size) for name, array in part.columns.items()}
                found |= {name: from_numpy(a[first : first + size]) for name, a in arrays.items()}
                if ROW_NUMBER in columns:
                    found[ROW_NUMBER] = pa.array(np.arange(first, first + size))
                yield Chunk(part.file, part.file_row + start, first, found, size)

    def discard(self) -> None:
        while self._decoded:
            self._decoded.popitem()[1].path.unlink()

    def _parts(self, columns: list[str]) -> Iterator[Chunk]:
        if not self.spec.files:
            rank, size = self._context.hosts.rank, self._context.hosts.size
            first, last = (self.num_rows * r // size for r in (rank, rank + 1))
            yield Chunk("the arrays", first, first, {}, last - first)
        for number, decoded in sorted(self._decoded.items()):
            name, row = str(self.spec.files[number]), 0
            with pa.memory_map(str(decoded.path)) as source:
                for size, rows in decoded.parts:
                    batch = pa.ipc.open_stream(source.read_buffer(size)).read_next_batch()
                    found = {column: self._alike(column, batch[column]) for column in columns}
                    yield Chunk(name, row, self._firsts[number] + row, found, rows)
                    row += rows

    def _alike(self, column: str, array: Any) -> Any:
        """A reader that sees only single values in a part cannot tell that they are lists."""
        if column not in self._lists or is_list(array.type):
            return array
        offsets = np.concatenate([[0], np.cumsum(array.is_valid().to_numpy(zero_copy_only=False))])
        return pa.LargeListArray.from_arrays(offsets, array.drop_null(), mask=array.is_null())


def load_all(groups: Sequence[Sequence[Spool]], context: BuildContext) -> None:
    """Collective. Each group, of node or of edge tables, has its own threads."""
    stop, jobs = threading.Event(), []
    pools = [ThreadPoolExecutor(group[0].reading.threads) for group in groups]
    try:
        with context.bar("Reading") as bar:
            for group, pool in zip(groups, pools):
                for spool in group:
                    mine = [
                        n for n, f in enumerate(spool.spec.files) if f.reader == context.hosts.rank
                    ]
                    jobs += [pool.submit(spool.decode, number, bar, stop) for number in mine]
                    for job in () if context.options.parallel else jobs:
                        job.result()
            for job in jobs:
                job.result()
    finally:
        stop.set()
        for pool in pools:
            pool.shutdown(cancel_futures=True)
    for spool in (spool for group in groups for spool in group):
        spool.settle()
