"""Telling a source that needs building from a finished dataset."""

from os import PathLike
from pathlib import Path
from typing import Any

from lightning_gnn.builder.dataset import build_dataset
from lightning_gnn.builder.options import PARTITIONERS
from lightning_gnn.builder.sources.source import SPEC_NAME
from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.storage import Build, is_dataset

# These say how to build and not what, so they are allowed with a finished dataset too.
_PROCESS_OPTIONS = (
    "memory_limit",
    "parallel",
    "node_reading",
    "edge_reading",
    "progress",
    "spread",
)


def is_finished(source: Any) -> bool:
    """Return whether `source` is opened as it is, with no check against a spec."""
    if not isinstance(source, str | PathLike):
        return isinstance(source, Graph)
    path = Path(source).expanduser()
    return is_dataset(path) and not _rebuild_options(path)


def open_source(source: Any, **build_options: Any) -> Graph:
    """Open `source` as a graph, building it if needed. An option that is None counts as unset."""
    options = {name: value for name, value in build_options.items() if value is not None}
    if not is_finished(source):
        if isinstance(source, str | PathLike):
            path = Path(source).expanduser()
            if is_dataset(path):
                options = {"root": source, **_rebuild_options(path), **options}
        return build_dataset(source, **options)
    graph = source if isinstance(source, Graph) else Graph.open(source)
    refused = [name for name, value in options.items() if name not in _PROCESS_OPTIONS and value]
    if refused:
        raise InputError(
            f"The options {refused} apply to a spec, but the source is a finished graph "
            f"({graph.path or 'in memory'}). Remove them, or give the spec as the source."
        )
    return graph


def _rebuild_options(root: Path) -> dict[str, Any]:
    """Return the options that keep a dataset up to date with the spec in its own folder.

    The result is empty if there is no such spec, or if the manifest is not enough to build again.
    """
    if not (root / SPEC_NAME).is_file():
        return {}
    manifest = Build.open(root).manifest
    options = manifest["options"]
    is_customized = options["partitioner"] not in PARTITIONERS or "splitter" in options
    if is_customized or "spread" in manifest or "sources" in manifest:
        return {}
    return options
