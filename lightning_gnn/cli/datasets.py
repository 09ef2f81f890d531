"""The `init`, `build` and `inspect` commands."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.sources.opening import open_source
from lightning_gnn.builder.sources.source import SPEC_NAME
from lightning_gnn.cli import plots
from lightning_gnn.cli.config import BUILD_OPTIONS, MACHINE_OPTIONS, Config
from lightning_gnn.cli.factory import data_options
from lightning_gnn.errors import InputError
from lightning_gnn.graph.cut import divide
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import TypeSchema
from lightning_gnn.graph.storage import Build


def init(config: Config) -> None:
    from lightning_gnn.builder.spec.draft import draft_spec  # loads pyarrow

    folder = Path(str(config.values["data"]["source"] or "."))
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name that of your tables: data.source=FOLDER.")
    spec = folder / SPEC_NAME
    if spec.exists() and not config.values["force"]:
        raise InputError(f"{spec} exists. Edit it, or replace it with force=true.")
    text = draft_spec(folder)
    spec.write_text(text, encoding="utf-8")
    print(f"{text}\nCheck it, then run: lightning-gnn fit data.source={shlex.quote(str(spec))}")


def build(config: Config) -> None:
    graph = _open(config.values, force=config.values["force"] or None)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print("\n".join(_describe(graph)))


def inspect(config: Config) -> None:
    picture = config.values["plot"]
    if picture:
        plots.check(picture)
    graph = _open(config.values)
    print("\n".join([*_describe(graph), *_partitions(graph)]))
    stored = Build(Path(str(graph.path)))
    stored.verify()
    print(f"All {len(stored.manifest['files'])} files match their checksums.")
    if picture:
        plots.dataset(graph, picture)
        print(f"Degrees and partitions are plotted in {picture}")


def _open(config: dict[str, Any], **options: Any) -> Graph:
    data = data_options(config)
    if data["source"] is None:
        raise InputError("Name the spec or the built dataset: data.source=PATH.")
    options |= {key: data[key] for key in (*BUILD_OPTIONS, *MACHINE_OPTIONS)}
    return open_source(data["source"], **options)


def _partitions(graph: Graph) -> Iterator[str]:
    division = divide(graph)
    if len(division.nodes) == 1:
        return
    yield f"{'partition':>9}{'nodes':>15}{'edges':>17}{'cut':>17}"
    for i, (nodes, edges, cut) in enumerate(zip(division.nodes, division.edges, division.cut)):
        cut_text = f"{cut:,}" if i in division.here else "elsewhere"
        yield f"{i:9}{nodes:15,}{edges:17,}{cut_text:>17}"
    total_cut = division.cut.sum()
    share = total_cut / max(division.edges[division.here].sum(), 1)
    scope = "this part" if graph.part else "all"
    yield f"Edge cut: {total_cut:,}, or {share:.1%} of {scope}"


def _describe(graph: Graph) -> Iterator[str]:
    yield f"Dataset {graph.fingerprint[:12]} in {graph.path}"
    part = graph.part
    if part:
        yield f"This is part {part.machine} of a dataset on {part.machines} machines."
    for name, node in graph.schema.nodes.items():
        yield f"{name}: {node.count:,} nodes"
        yield from _attributes(node)
        sizes = np.diff(graph.partitions(name))
        if len(sizes) > 1:
            yield f"  partitions: {len(sizes)}, of {sizes.min():,} to {sizes.max():,} nodes"
    for relation, edge in graph.schema.edges.items():
        yield f"{relation[0]} -[{relation[1]}]-> {relation[2]}: {edge.count:,} edges"
        yield from _attributes(edge)
        degree = np.diff(graph.edge_stores[relation].indptr)
        if len(degree):
            yield (
                f"  in-degree: mean {degree.mean():.1f}, largest {degree.max():,}, "
                f"zero for {np.count_nonzero(degree == 0):,} nodes"
            )
    graphs = graph.schema.graphs
    if graphs:
        yield f"small graphs: {graphs.count:,}"
        yield from _attributes(graphs)


def _attributes(schema: TypeSchema) -> Iterator[str]:
    for name, feature in schema.features.items():
        yield f"  feature {name}: {feature.size} of {feature.dtype}"
    label = schema.label
    if label:
        line = f"  label: {label.kind}, size {label.size}"
        if label.classes:
            names = ", ".join(map(str, label.classes[:10]))
            more = ", ..." if label.size > 10 else ""
            line += f" ({names}{more})"
        yield line
    for name, count in schema.label_edges.items():
        yield f"  {name}: {count:,} pairs"
    if schema.splits:
        yield "  splits: " + ", ".join(f"{name} {n:,}" for name, n in schema.splits.items())
