"""Building one node type, or the small graphs of a collection."""

import logging
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.spec.fields import NodeSpec
from lightning_gnn.builder.storage.output import Folder
from lightning_gnn.builder.storage.sorter import Fields, Sorter
from lightning_gnn.builder.tables.chunks import Chunk, is_text
from lightning_gnn.builder.tables.csc import write_lists
from lightning_gnn.builder.tables.id_set import IdSet
from lightning_gnn.builder.tables.table import Table
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import TypeSchema

log = logging.getLogger(__name__)
_ROW_GROUP = 1 << 20
_FEW = 4


class NodeBuilder:
    """Takes a type's ids from its table and from the edges; once they are partitioned, writes it.

    Every machine gets all ids. The methods are collective.
    """

    partitions: list[int]

    def __init__(self, key: str, spec: NodeSpec, context: BuildContext) -> None:
        self.spec, self.ids, self._context = spec, IdSet(context), context
        others = [column for column in (spec.graph, spec.partition) if column]
        self.table = Table(key, spec, [(spec.id, self.ids)], context, others)
        self.graph_of: np.ndarray | None = None

    @property
    def bounds(self) -> list[int]:
        """Of the ids that each machine owns: an equal share of the partitions."""
        count, size = len(self.partitions) - 1, self._context.hosts.size
        return [self.partitions[count * rank // size] for rank in range(size + 1)]

    def survey(self) -> None:
        table, hosts, column = self.table, self._context.hosts, self.spec.id
        table.survey([self.spec.graph] if self.spec.graph else [])
        for chunk in hosts.rounds(table.chunks("Numbering", [column], 64 * hosts.size)):
            for rank, ids in enumerate(hosts.gather(chunk and _compact(chunk.columns[column]))):
                new = None if ids is None else self.ids.add(ids)
                if chunk and new is not None and rank == hosts.rank:
                    table.row_errors.add(
                        chunk, column, ~new, "a duplicate id", "Keep one row for each."
                    )
        table.check()

    def add(self, chunks: Iterable[Chunk], column: str) -> None:
        """Make nodes of the ids that are new."""

        def unknown(chunk: Chunk) -> Any:
            ids = chunk.columns[column]
            return ids.filter(self.ids.find(ids) < 0)

        for new in self._context.hosts.rounds(map(unknown, chunks)):
            for ids in self._context.hosts.gather(new):
                if ids is not None and len(ids):
                    self.ids.add(ids)

    def warn_of_strays(self) -> None:
        """A few texts among integer ids are more likely a header, or floats, than nodes."""
        strays: list[str] = []
        for _, ids in self.ids.parts() if is_text(self.ids.kind) else ():
            odd = ids.filter(pc.invert(pc.match_substring_regex(ids, r"^-?\d+$")))
            if len(strays := strays + odd[: _FEW + 1].to_pylist()) > _FEW:
                break
        floats = all(re.fullmatch(r"-?\d+\.0", stray) for stray in strays)
        if strays and (floats or 2 * len(strays) < self.ids.count > _FEW >= len(strays)):
            message = "%s: among its integer ids are %s, which are nodes of their own."
            log.warning(message, self.spec.place, strays[:4])

    def write(self, folder: Folder) -> TypeSchema:
        table, sorter = self.table, Sorter(self._context, self.table.kinds, self.bounds)
        if folder.writes_copies:
            with pq.ParquetWriter(
                folder.path("ids.parquet"), pa.schema({"id": self.ids.kind})
            ) as out:
                for start in range(0, max(self.ids.count, 1), _ROW_GROUP):
                    out.write_table(
                        pa.table({"id": self.ids.take(slice(start, start + _ROW_GROUP))})
                    )
        for name, scale in table.scales.items():
            folder.save(name, scale)

        def records(chunk: Chunk) -> Fields:
            numbers = table.find(chunk)
            return {"key": numbers[0], **table.attributes(chunk, numbers)}

        splits: dict[str, int] = {}
        if table.kinds:
            sorter.fill(records, table.chunks("Encoding", table.columns, 2 * sorter.row_bytes))
            parts = (run.fields for run in sorter.placed(table.blanks))
            _, splits = folder.write(table.kinds, parts, self.bounds)
        return table.schema(self.ids.count, splits)

    def write_members(self, folder: Folder, graphs: "NodeBuilder") -> None:
        """On one machine only. Also finds `graph_of`."""
        table, column = self.table, str(self.spec.graph)
        self.graph_of = graph_of = self._context.scratch.zeros(self.ids.count, np.int64)
        for chunk in table.chunks("Grouping", [self.spec.id, column]):
            graph_of[table.find(chunk)[0]] = found = graphs.ids.find(chunk.columns[column])
            fix = f"Add them to {graphs.spec.place}."
            table.row_errors.add(chunk, column, found < 0, "an unknown graph", fix)
        table.check()
        if missing := self.ids.count - table.spool.num_rows:
            raise InputError(
                f"{self.spec.place}: {missing:,} node(s) come from `unknown: create`, and so are "
                "in no graph. List them in the table."
            )

        def pairs(part: slice) -> tuple[np.ndarray, np.ndarray]:
            return graph_of[part], np.arange(part.start, part.stop)

        write_lists(folder, pairs, self._context.slices(len(graph_of)), graphs.bounds)


def _compact(ids: Any) -> Any:
    """A slice pickles with all of the array that it was cut from."""
    return pa.concat_arrays([ids])
