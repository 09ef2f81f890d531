"""Building one edge table into its relation, and the reverse relation if it has one."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from lightning_gnn.build.node_ids import join, read_ids
from lightning_gnn.build.nodes import NodeBuilder
from lightning_gnn.build.sources import Chunk
from lightning_gnn.build.spec import EdgeSpec
from lightning_gnn.build.staging import Folder
from lightning_gnn.build.table import Layout, Table
from lightning_gnn.graph.ids import find_ids
from lightning_gnn.graph.lists import Lists, check_inside_graphs
from lightning_gnn.graph.schema import Relation, TypeSchema
from lightning_gnn.kernels.cpu.csc import fill_csc, index_dtype
from lightning_gnn.kernels.cpu.draws import mix

log = logging.getLogger(__name__)
_ROWS_AT_ONCE = 1 << 22


class EdgeBuilder:
    """Checks a table and offers its ids to the node types; writes it once those are numbered."""

    def __init__(
        self,
        name: str,
        spec: EdgeSpec,
        nodes: Mapping[str, NodeBuilder],
        progress: bool,
        labels: bool = False,
    ) -> None:
        self._spec = spec
        self._table = Table(name, spec, progress)
        self._ends = [(end, nodes[end.type]) for end in (spec.src, spec.dst)]
        self.relations: list[Relation] = [(spec.src.type, name, spec.dst.type)]
        if spec.reverse:
            self.relations.append((spec.dst.type, spec.reverse, spec.src.type))
        for chunk in self._table.survey([spec.src.column, spec.dst.column]):
            for end, builder in self._ends:
                ids = read_ids(chunk, end.column, self._table.faults)
                if spec.unknown == "create" or not (builder.spec.files or labels):
                    builder.add(ids)
        self._label_edges = {
            kind: EdgeBuilder(f"{kind} of {name}", table, nodes, progress, labels=True)
            for kind, table in spec.label_edges.items()
        }

    def write(
        self,
        folders: Mapping[Relation, Folder],
        scratch: Folder,
        graph_of: Mapping[str, np.ndarray],
    ) -> dict[Relation, TypeSchema]:
        """`graph_of` has each node's small graph, by type, if the dataset is a collection."""
        spec, name = self._spec, self.relations[0][1]
        sizes, ends, kept = self._join(scratch)
        src, dst, rows = self._directed(ends, kept, sizes, scratch)
        if graph_of:
            check_inside_graphs(
                spec.place, graph_of[spec.src.type][src], graph_of[spec.dst.type][dst]
            )
        layouts = [_write_csc(folders[self.relations[0]], src, dst, rows, *sizes)]
        if spec.reverse:
            layouts.append(_write_csc(folders[self.relations[1]], dst, src, rows, *sizes[::-1]))

        def hashes() -> np.ndarray:
            # The extra entry stands in for dropped ends, which are -1.
            by_node = [np.append(b.numbering.hashes, np.uint64(0)) for _, b in self._ends]
            return mix(by_node[0][ends[0]] + by_node[1][ends[1]])  # as `pair_hashes`

        schema = self._table.write(layouts, kept, hashes, scratch)
        pairs = {
            kind: table._write_lists(folders[self.relations[0]] / kind, scratch / kind)
            for kind, table in self._label_edges.items()
        }
        own = replace(schema, reverse=name if spec.undirected else spec.reverse, label_edges=pairs)
        return dict(zip(self.relations, [own, replace(schema, reverse=name, derived=True)]))

    def _write_lists(self, folder: Folder, scratch: Folder) -> int:
        sizes, ends, kept = self._join(scratch)
        lists = Lists.of(ends[0][kept], ends[1][kept], sizes[0])
        folder.save_lists(lists)
        return len(lists.indices)

    def _join(self, scratch: Folder) -> tuple[list[int], list[np.ndarray], np.ndarray]:
        """The node counts of both ends, each row's ends, and whether both are known."""
        sizes = [len(builder.numbering.ids) for _, builder in self._ends]
        ends = self._map_ends(sizes, scratch)
        kept = (ends[0] >= 0) & (ends[1] >= 0)
        if dropped := len(kept) - np.count_nonzero(kept):
            place = self._spec.place
            log.warning("%s: dropped %d edge(s) with an unknown endpoint.", place, dropped)
        return sizes, ends, kept

    def _map_ends(self, sizes: list[int], scratch: Folder) -> list[np.ndarray]:
        """Each row's endpoints as internal ids, -1 where unknown."""
        table = self._table
        ends = [
            scratch.create(f"end-{side}", (table.num_rows,), index_dtype(size))
            for side, size in enumerate(sizes)
        ]
        chunks = table.read([end.column for end, _ in self._ends], "Joining")
        # Each join first hashes all node ids, so it is given several times as many rows.
        for group in _grouped(chunks, max(4 * max(sizes), _ROWS_AT_ONCE)):
            for out, (end, builder) in zip(ends, self._ends):
                ids = join([read_ids(chunk, end.column, table.faults) for chunk in group])
                out[group[0].table_row : group[-1].rows.stop] = find_ids(ids, builder.numbering.ids)
                if self._spec.unknown == "error":
                    problem = f"an unknown endpoint, which is no node of type {end.type!r}"
                    fix = "Add those nodes, or set `unknown: drop` or `unknown: create`."
                    for chunk in group:
                        table.faults.add(chunk, end.column, out[chunk.rows] < 0, problem, fix)
        table.faults.check(self._spec.place)
        return ends

    def _directed(
        self, ends: list[np.ndarray], kept: np.ndarray, sizes: list[int], scratch: Folder
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The source, destination and table row of each edge of the relation."""
        # A self-loop is its own opposite, so it is not added again.
        chosen = [kept, kept & (ends[0] != ends[1])] if self._spec.undirected else [kept]
        count = sum(int(np.count_nonzero(marks)) for marks in chosen)
        src = scratch.create("src", (count,), index_dtype(sizes[0]))
        dst = scratch.create("dst", (count,), index_dtype(sizes[1]))
        rows = scratch.create("rows", (count,), index_dtype(max(count, len(kept))))
        done = 0
        for flip, marks in enumerate(chosen):
            for start in range(0, len(marks), _ROWS_AT_ONCE):
                picked = start + np.flatnonzero(marks[start : start + _ROWS_AT_ONCE])
                part = slice(done, done + len(picked))
                src[part], dst[part], rows[part] = (
                    ends[flip][picked],
                    ends[1 - flip][picked],
                    picked,
                )
                done += len(picked)
        return src, dst, rows


def _grouped(chunks: Iterator[Chunk], rows: int) -> Iterator[list[Chunk]]:
    group: list[Chunk] = []
    for chunk in chunks:
        group.append(chunk)
        if chunk.rows.stop - group[0].table_row >= rows:
            yield group
            group = []
    if group:
        yield group


def _write_csc(
    folder: Folder, src: np.ndarray, dst: np.ndarray, rows: np.ndarray, num_src: int, num_dst: int
) -> Layout:
    offset = index_dtype(len(src))
    indptr = folder.create("indptr", (num_dst + 1,), offset)
    indices = folder.create("indices", src.shape, src.dtype)
    order = folder.create("rows", src.shape, rows.dtype)
    fill_csc(src, dst, indptr, indices, order, folder.create("out-degree", (num_src,), offset))
    for start in range(0, len(order), _ROWS_AT_ONCE):
        part = order[start : start + _ROWS_AT_ONCE]
        part[:] = rows[part]
    return Layout(folder, order)
