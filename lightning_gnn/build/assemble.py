"""The steps of one build, in order."""

import logging
import shutil
from typing import Any

import numpy as np

from lightning_gnn.build.edges import EdgeBuilder
from lightning_gnn.build.nodes import NodeBuilder
from lightning_gnn.build.spec import NodeSpec, Spec
from lightning_gnn.build.staging import Folder
from lightning_gnn.graph.lists import Lists
from lightning_gnn.graph.schema import Relation, Schema, TypeSchema
from lightning_gnn.graph.stores import transpose

log = logging.getLogger(__name__)


def write_arrays(
    spec: Spec, build: Folder, partitions: int, partitioner: str, progress: bool
) -> dict[str, Any]:
    """Write a dataset's arrays into `build`. Returns the manifest's entries for them."""
    report = log.info if progress else log.debug
    nodes = {name: NodeBuilder(name, node, progress) for name, node in spec.nodes.items()}
    edges = [EdgeBuilder(name, edge, nodes, progress) for name, edge in spec.edges.items()]

    node_schemas = {}
    for i, (name, node) in enumerate(nodes.items()):
        schema = node.write(build / f"nodes/{i}", build / "scratch", partitions, partitioner)
        shutil.rmtree(build.path / "scratch")
        node_schemas[name] = schema
        label = f", {schema.label.kind} label of size {schema.label.size}" if schema.label else ""
        report("  %s: %s nodes%s", name, f"{schema.count:,}", label)

    graph_schema = None
    graph_of: dict[str, np.ndarray] = {}
    if spec.graphs:
        graph_schema, graph_of = _write_graphs(spec.graphs, nodes, build, progress)
        report("  %s graphs", f"{graph_schema.count:,}")

    relations = sorted(relation for edge in edges for relation in edge.relations)
    folders = {relation: build / f"edges/{i}" for i, relation in enumerate(relations)}
    edge_schemas: dict[Relation, TypeSchema] = {}
    for edge in edges:
        edge_schemas |= edge.write(folders, build / "scratch", graph_of)
        shutil.rmtree(build.path / "scratch")
        for relation in edge.relations:
            report("  %s: %s edges", relation[1], f"{edge_schemas[relation].count:,}")

    for (src, _, _), folder in folders.items() if spec.outward else ():
        indptr, indices = (np.load(folder.path / f"{k}.npy", "r") for k in ("indptr", "indices"))
        transpose(
            np.asarray(indptr),
            np.asarray(indices),
            node_schemas[src].count,
            (folder / "out").create,
        )

    direction = "out" if spec.outward else "in"
    edge_schemas = {r: edge_schemas[r] for r in relations}
    return {
        "schema": Schema(node_schemas, edge_schemas, None, graph_schema, direction).to_dict(),
        "partitions": {name: node.numbering.partitions for name, node in nodes.items()},
    }


def _write_graphs(
    spec: NodeSpec, nodes: dict[str, NodeBuilder], build: Folder, progress: bool
) -> tuple[TypeSchema, dict[str, np.ndarray]]:
    """The small graphs are built like a node type. Also returns each node's graph."""
    graphs = NodeBuilder("graphs", spec, progress)
    if not spec.files:
        for node in nodes.values():
            graphs.add(node.graphs)
    schema = graphs.write(build / "graphs", build / "scratch", 1, "range")
    shutil.rmtree(build.path / "scratch")
    graph_of = {name: node.find_graphs(graphs) for name, node in nodes.items()}
    for i, ids in enumerate(graph_of.values()):
        (build / f"nodes/{i}/members").save_lists(Lists.of(ids, np.arange(len(ids)), schema.count))
    return schema, graph_of
