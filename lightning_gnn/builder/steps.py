"""The steps of one build, in order. Every machine takes each of them."""

import logging
from typing import Any

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.partitioning import metis, partitioners
from lightning_gnn.builder.spec.fields import Spec
from lightning_gnn.builder.storage.output import Folder
from lightning_gnn.builder.tables.edges import EdgeBuilder
from lightning_gnn.builder.tables.nodes import NodeBuilder
from lightning_gnn.builder.tables.spool import load_all
from lightning_gnn.errors import InputError, check_choice
from lightning_gnn.graph.schema import Relation, Schema, TypeSchema
from lightning_gnn.graph.storage import ASSIGNMENT

log = logging.getLogger(__name__)


def write_arrays(spec: Spec, build: Folder) -> tuple[dict[str, Any], bool]:
    """Returns the manifest's entries for them, and whether `encode_like` made a difference."""
    context = build.context
    report = log.info if context.options.progress else log.debug
    _check_options(spec, context)
    nodes = {name: NodeBuilder(f"nodes.{name}", node, context) for name, node in spec.nodes.items()}
    edges = [EdgeBuilder(name, edge, nodes, context) for name, edge in spec.edges.items()]
    graphs = NodeBuilder("graphs", spec.graphs, context) if spec.graphs else None
    labels = [table for edge in edges for table in edge.label_edges.values()]
    listed = [*nodes.values(), *filter(None, [graphs])]
    load_all([[b.table.spool for b in listed], [b.table.spool for b in edges + labels]], context)

    for node in listed:
        node.survey()
    for edge in edges:
        edge.survey()
    for node in nodes.values() if graphs and not graphs.spec.has_rows else ():
        listed[-1].add(node.table.chunks("Numbering", [column := str(node.spec.graph)]), column)
    for node in listed:
        node.ids.sort()  # so that the order of rows and files is lost
        node.warn_of_strays()
    tables = [each.table for each in listed] + [edge.table for edge in edges]
    for table in tables:
        table.learn()
    _partition(nodes, edges, build, spec.outward)

    node_schemas, graph_schema = {}, None
    if graphs:
        graphs.partitions = [0, graphs.ids.count]
        graph_schema = graphs.write(build / "graphs")
        report("  %s graphs", f"{graph_schema.count:,}")
    for i, (name, node) in enumerate(nodes.items()):
        node_schemas[name] = schema = node.write(build / f"nodes/{i}")
        if graphs:
            node.write_members(build / f"nodes/{i}/members", graphs)
        node.table.spool.discard()
        label = f", {schema.label.kind} label of size {schema.label.size}" if schema.label else ""
        report("  %s: %s nodes%s", name, f"{schema.count:,}", label)

    relations = sorted(relation for edge in edges for relation in edge.relations)
    folders = {relation: build / f"edges/{i}" for i, relation in enumerate(relations)}
    edge_schemas: dict[Relation, TypeSchema] = {}
    for edge in edges:
        edge_schemas |= edge.write(folders, spec.outward)
        for relation in edge.relations:
            report("  %s: %s edges", relation[1], f"{edge_schemas[relation].count:,}")

    direction = "out" if spec.outward else "in"
    edge_schemas = {r: edge_schemas[r] for r in relations}
    entries: dict[str, Any] = {
        "schema": Schema(node_schemas, edge_schemas, None, graph_schema, direction).to_dict(),
        "partitions": {name: node.partitions for name, node in nodes.items()},
    }
    if any(node.partition for node in spec.nodes.values()):
        entries["assigned"] = True
    if build.apart:
        place = {"machine": context.hosts.rank, "machines": context.hosts.size}
        entries["spread"] = place | {"rows": build.cuts}
    return entries, any(table.is_borrowed for table in tables)


def _check_options(spec: Spec, context: BuildContext) -> None:
    for name in context.options.splitters:
        check_choice(
            "splitter.table", name, [*spec.nodes, *spec.edges, *["graphs"] * bool(spec.graphs)]
        )
        if name in spec.nodes and (name in spec.edges or not spec.nodes[name].has_rows):
            raise InputError(f"splitter: {name!r} must name just one table that has rows.")
    if spec.graphs and context.hosts.size > 1:
        raise InputError("A collection of small graphs cannot be spread. Build it on each machine.")
    if context.options.partitioner == "metis":
        metis.metis_library()
        for node in (node for node in spec.nodes.values() if node.partition):
            raise InputError(f"{node.place} has `partition`. Remove it, or do not choose metis.")


def _partition(
    nodes: dict[str, NodeBuilder], edges: list[EdgeBuilder], build: Folder, outward: bool
) -> None:
    context, count = build.context, build.context.options.partitions
    by_metis = context.options.partitioner == "metis"
    owners = metis.assign_by_metis(nodes, edges, count, outward) if by_metis else {}
    for name, node in nodes.items():
        found = owners[name] if by_metis else partitioners.assign(name, node, context)
        partitioners.renumber(node, found, count, context)
    if by_metis:
        partitioners.save_assignment(build.path(ASSIGNMENT), nodes)
