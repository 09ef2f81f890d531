"""Building one edge table into its relation, and the reverse relation if it has one."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.spec.fields import EdgeSpec
from lightning_gnn.builder.storage.output import Folder
from lightning_gnn.builder.storage.sorter import Fields, Sorter
from lightning_gnn.builder.tables.chunks import Chunk
from lightning_gnn.builder.tables.csc import Written, pair_sorter, write_csc, write_lists
from lightning_gnn.builder.tables.nodes import NodeBuilder
from lightning_gnn.builder.tables.table import Table, known
from lightning_gnn.graph.csr import check_inside_graphs
from lightning_gnn.graph.schema import LABEL_EDGES, Relation, TypeSchema
from lightning_gnn.kernels.cpu.csc import index_dtype

log = logging.getLogger(__name__)


class EdgeBuilder:
    """Checks a table and offers its ids to the node types; writes it once those are numbered.

    The methods are collective.
    """

    def __init__(
        self, name: str, spec: EdgeSpec, nodes: Mapping[str, NodeBuilder], context: BuildContext
    ) -> None:
        self.spec, self._context = spec, context
        self.src, self.dst = nodes[spec.src.type], nodes[spec.dst.type]
        ends = [(spec.src.column, self.src.ids), (spec.dst.column, self.dst.ids)]
        self.table = Table(f"edges.{name}", spec, ends, context)
        self.relations: list[Relation] = [(spec.src.type, name, spec.dst.type)]
        if spec.reverse:
            self.relations.append((spec.dst.type, spec.reverse, spec.src.type))
        self.label_edges = {
            kind: EdgeBuilder(f"{name}.{kind}", table, nodes, context)
            for kind, table in spec.label_edges.items()
        }
        self._dropped: list[int] = []
        self._example: object = None  # of an unknown endpoint

    def survey(self, labels: bool = False) -> None:
        self.table.survey()
        for end, builder in ((self.spec.src, self.src), (self.spec.dst, self.dst)):
            if self.spec.unknown == "create" or not (builder.spec.has_rows or labels):
                chunks = self.table.chunks("Numbering", [end.column], 64 * self._context.hosts.size)
                builder.add(chunks, end.column)
        for table in self.label_edges.values():
            table.survey(labels=True)

    def write(
        self, folders: Mapping[Relation, Folder], outward: bool
    ) -> dict[Relation, TypeSchema]:
        spec, table, name = self.spec, self.table, self.relations[0][1]
        num_rows, sizes = table.spool.num_rows, (self.src.ids.count, self.dst.ids.count)
        sorter = pair_sorter(
            self._context, table.kinds, self.dst.bounds, sizes[0], index_dtype(2 * num_rows)
        )
        row_bytes = sorter.row_bytes * (2 + 2 * spec.undirected)
        sorter.fill(self._records, table.chunks("Joining", table.columns, row_bytes))
        self._finish_join()
        count = self._context.hosts.bounds(sorter.count)[-1]
        kinds = {"rows": (index_dtype(max(count, num_rows)), ()), **table.kinds}

        def finish(fields: Fields) -> Fields:
            fields["rank"][fields["rank"] >= num_rows] -= num_rows
            return fields

        layout = (("out-degree", "rows"), finish)
        written = [write_csc(folders[self.relations[0]], sorter, kinds, sizes, *layout)]
        if spec.reverse:
            sorter = written[0].flipped(self._context, table.kinds, self.src.bounds, "rows")
            written.append(
                write_csc(folders[self.relations[1]], sorter, kinds, sizes[::-1], *layout)
            )
        del sorter
        for relation, csc, source in zip(self.relations, written, (self.src, self.dst)):
            for file, scale in table.scales.items():
                folders[relation].save(file, scale)
            if outward:
                self._write_transposed(folders[relation] / "out", csc, source)
        pairs = {
            kind: labels._write_lists(folders[self.relations[0]] / kind, kind in LABEL_EDGES)
            for kind, labels in self.label_edges.items()
        }
        schema = table.schema(count, written[0].splits)
        reverse = name if spec.undirected else spec.reverse
        own = replace(schema, reverse=reverse, label_edges=pairs, anchors=spec.anchors)
        return dict(zip(self.relations, [own, replace(schema, reverse=name, derived=True)]))

    def _records(self, chunk: Chunk) -> Fields:
        """An edge's rank is its row; that of an opposite edge comes after all rows."""
        (src, dst), kept = self._join(chunk)
        total = self.table.spool.num_rows
        rows = np.arange(
            chunk.table_row, chunk.table_row + chunk.size, dtype=index_dtype(2 * total)
        )
        fields = {
            "key": dst,
            "other": src,
            "rank": rows,
            **self.table.attributes(chunk, [src, dst]),
        }
        fields = _where(fields, kept)
        if self.src.graph_of is not None and self.dst.graph_of is not None:
            ends = self.src.graph_of[fields["other"]], self.dst.graph_of[fields["key"]]
            check_inside_graphs(self.spec.place, *ends)
        if not self.spec.undirected:
            return fields
        # A self-loop is its own opposite, so it is not added again.
        back = _where(fields, fields["key"] != fields["other"])
        back |= {"key": back["other"], "other": back["key"], "rank": back["rank"] + total}
        return {name: np.concatenate([values, back[name]]) for name, values in fields.items()}

    def _join(self, chunk: Chunk) -> tuple[list[np.ndarray], np.ndarray]:
        """Each row's ends, and whether both are known."""
        kept = known(numbers := self.table.find(chunk))
        self._dropped.append(chunk.size - int(np.count_nonzero(kept)))
        for end, found in zip((self.spec.src, self.spec.dst), numbers):
            if self.spec.unknown == "error" and not kept.all():
                problem = f"an unknown endpoint, which is no node of type {end.type!r}"
                fix = "Add those nodes, or set `unknown: drop` or `unknown: create`."
                self.table.row_errors.add(chunk, end.column, found < 0, problem, fix)
            elif self._example is None and not kept.all() and found.min() < 0:
                self._example = chunk.columns[end.column][int(found.argmin())].as_py()
        return numbers, kept

    def _finish_join(self) -> None:
        self.table.check()
        self.table.spool.discard()
        if dropped := self._context.hosts.bounds(sum(self._dropped))[-1]:
            example = "" if self._example is None else f", such as {self._example!r:.60}"
            message = "%s: dropped %d edge(s) with an unknown endpoint%s."
            log.warning(message, self.spec.place, dropped, example)

    def _write_lists(self, folder: Folder, distinct: bool) -> int:
        def pairs(chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
            (src, dst), kept = self._join(chunk)
            return src[kept], dst[kept]

        chunks = self.table.chunks("Joining", self.table.columns, 64 * self._context.hosts.size)
        count = write_lists(folder, pairs, chunks, self.src.bounds, distinct)
        self._finish_join()
        return count

    def _write_transposed(self, folder: Folder, csc: Written, source: NodeBuilder) -> None:
        """With its own copy of the attributes, so that they lie with the source's owner."""
        context, offset = self._context, (csc.indptr.dtype, ())
        kinds = {name: kind for name, kind in self.table.kinds.items() if name != "split"}
        sorter = csc.flipped(context, kinds, source.bounds, None)
        sizes = (len(csc.indptr) - 1, source.ids.count)
        out = write_csc(
            folder, sorter, {"ids": offset, **kinds}, sizes, ("out_degree", "ids"), dict
        )
        ids, first = out.rows["ids"], out.bounds[context.hosts.rank]
        sorter = Sorter(context, {"positions": offset}, csc.bounds)
        sorter.fill(
            lambda part: {"key": ids[part], "positions": first + np.arange(part.start, part.stop)},
            context.slices(len(ids), 4 * sorter.row_bytes),
        )
        folder.write({"positions": offset}, (run.fields for run in sorter.placed({})), csc.bounds)


def _where(fields: Fields, marks: np.ndarray) -> Fields:
    return dict(fields) if marks.all() else {name: rows[marks] for name, rows in fields.items()}
