"""Building one node type."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_gnn.build.node_ids import Numbering, join, number_nodes, read_ids, stable_hash
from lightning_gnn.build.spec import NodeSpec
from lightning_gnn.build.staging import Folder
from lightning_gnn.build.table import Layout, Table
from lightning_gnn.graph.ids import find_ids
from lightning_gnn.graph.schema import TypeSchema


class NodeBuilder:
    """Reads a type's ids, takes more from the edges, then numbers and writes the nodes."""

    numbering: Numbering

    def __init__(self, name: str, spec: NodeSpec, progress: bool) -> None:
        self.spec = spec
        self._table = table = Table(name, spec, progress)
        self._listed = join([read_ids(c, spec.id, table.faults) for c in table.survey([spec.id])])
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
        layout = Layout(folder, find_ids(self.numbering.ids, self._listed))
        kept = np.ones(len(self._listed), bool)
        return self._table.write([layout], kept, lambda: stable_hash(self._listed), scratch)

    def _merge(self) -> None:
        if self._added:
            self._known, self._added = join([self._known, *self._added]).unique(), []
