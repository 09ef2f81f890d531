"""The `build` and `inspect` commands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.build.source import open_source
from lightning_gnn.cli.config import BUILD_OPTIONS, Config
from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import TypeSchema
from lightning_gnn.graph.storage import Build


def build(config: Config) -> None:
    """Build a spec into a dataset, unless it is up to date"""
    graph = _open(config.values["data"], force=config.values["force"] or None)
    print("\n".join(_describe(graph)))


def inspect(config: Config) -> None:
    """Describe a dataset and verify its checksums"""
    graph = _open(config.values["data"])
    print("\n".join(_describe(graph)))
    stored = Build(Path(str(graph.path)))
    stored.verify()
    print(f"All {len(stored.manifest['files'])} files match their checksums.")


def _open(data: dict[str, Any], **options: Any) -> Graph:
    if data["source"] is None:
        raise InputError("Name the spec or the built dataset: data.source=PATH.")
    return open_source(data["source"], **{key: data[key] for key in BUILD_OPTIONS}, **options)


def _describe(graph: Graph) -> Iterator[str]:
    yield f"Dataset {graph.fingerprint[:12]} in {graph.path}"
    for name, node in graph.schema.nodes.items():
        yield f"{name}: {node.count:,} nodes"
        yield from _attributes(node)
        if len(sizes := np.diff(graph.partitions(name))) > 1:
            yield f"  partitions: {len(sizes)}, of {sizes.min():,} to {sizes.max():,} nodes"
    for relation, edge in graph.schema.edges.items():
        yield f"{relation[0]} -[{relation[1]}]-> {relation[2]}: {edge.count:,} edges"
        yield from _attributes(edge)
        if len(degree := np.diff(graph.edge_stores[relation].indptr)):
            yield (
                f"  in-degree: mean {degree.mean():.1f}, largest {degree.max():,}, "
                f"zero for {np.count_nonzero(degree == 0):,} nodes"
            )
    if graphs := graph.schema.graphs:
        yield f"small graphs: {graphs.count:,}"
        yield from _attributes(graphs)


def _attributes(schema: TypeSchema) -> Iterator[str]:
    for name, feature in schema.features.items():
        yield f"  feature {name}: {feature.size} of {feature.dtype}"
    if label := schema.label:
        names = ", ".join(map(str, label.classes[:10])) + (", ..." if label.size > 10 else "")
        yield f"  label: {label.kind}, size {label.size}" + (f" ({names})" if label.classes else "")
    for name, count in schema.label_edges.items():
        yield f"  {name}: {count:,} pairs"
    if schema.splits:
        yield "  splits: " + ", ".join(f"{name} {n:,}" for name, n in schema.splits.items())
