"""Building one node type."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_gnn.build.node_ids import Numbering, join, number_nodes, read_ids
from lightning_gnn.build.spec import NodeSpec
from lightning_gnn.build.staging import Folder
from lightning_gnn.build.table import Layout, Table
from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import find_ids, stable_hash
from lightning_gnn.graph.schema import TypeSchema


class NodeBuilder:
    """Reads a type's ids, takes more from the edges, then numbers and writes the nodes."""

    numbering: Numbering

    def __init__(self, name: str, spec: NodeSpec, progress: bool) -> None:
        self.spec = spec
        self._table = table = Table(name, spec, progress)
        columns = [spec.id, spec.graph] if spec.graph else [spec.id]
        chunks = [
            [read_ids(c, name, table.faults) for name in columns] for c in table.survey(columns)
        ]
        self._listed = join([chunk[0] for chunk in chunks])
        self.graphs = join([chunk[1] for chunk in chunks if spec.graph])  # of each row
        self._known = self._listed.unique()
        self._added: list[Any] = []
        if len(self._known) < len(self._listed):
            repeated = find_ids(self._listed, self._listed) != np.arange(len(self._listed))
            for chunk in table.read([spec.id], "Checking"):
                fix = "Keep one row for each node."
                table.faults.add(chunk, spec.id, repeated[chunk.rows], "a duplicate id", fix)
            table.faults.check(spec.place)

    def add(self, ids: Any) -> None:
        """Make nodes of any of these ids that the table lacks."""
        self._added.append(ids)
        # Merging costs as much as all ids so far, so wait until as many again have come.
        if sum(map(len, self._added)) > len(self._known):
            self._merge()

    def write(
        self, folder: Folder, scratch: Folder, partitions: int, partitioner: str
    ) -> TypeSchema:
        self._merge()
        self.numbering = number_nodes(self._known, partitions, partitioner)
        pq.write_table(pa.table({"id": self.numbering.ids}), folder.path / "ids.parquet")
        layout = Layout(folder, self._rows())
        kept = np.ones(len(self._listed), bool)
        return self._table.write([layout], kept, lambda: stable_hash(self._listed), scratch)

    def find_graphs(self, graphs: "NodeBuilder") -> np.ndarray:
        """Each node's small graph, by internal ids. Both must have been written."""
        found, rows = find_ids(self.graphs, graphs.numbering.ids), self._rows()
        if (found < 0).any():
            faults, fix = self._table.faults, f"Add them to {graphs.spec.place}."
            for chunk in self._table.read([str(self.spec.graph)], "Checking"):
                faults.add(
                    chunk, str(self.spec.graph), found[chunk.rows] < 0, "an unknown graph", fix
                )
            faults.check(self.spec.place)
        if (rows < 0).any():
            raise InputError(
                f"{self.spec.place}: {np.count_nonzero(rows < 0):,} node(s) come from `unknown: "
                "create`, and so are in no graph. List them in the table."
            )
        return found[rows]

    def _rows(self) -> np.ndarray:
        return find_ids(self.numbering.ids, self._listed)

    def _merge(self) -> None:
        if self._added:
            self._known, self._added = join([self._known, *self._added]).unique(), []
