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

# These say how to build and not what, so a finished dataset has no quarrel with them.
_MANNER = ("memory_limit", "parallel", "node_reading", "edge_reading", "progress", "spread")


def is_finished(source: Any) -> bool:
    if not isinstance(source, str | PathLike):
        return isinstance(source, Graph)
    return is_dataset(path := Path(source).expanduser()) and not _followed_options(path)


def open_source(source: Any, **build_options: Any) -> Graph:
    """The graph that `source` stands for, built first if need be. Options of None are unset."""
    options = {name: value for name, value in build_options.items() if value is not None}
    if not is_finished(source):
        if isinstance(source, str | PathLike) and is_dataset(path := Path(source).expanduser()):
            options = {"root": source, **_followed_options(path), **options}
        return build_dataset(source, **options)
    graph = source if isinstance(source, Graph) else Graph.open(source)
    if refused := [name for name, value in options.items() if name not in _MANNER and value]:
        raise InputError(
            f"The options {refused} apply to a spec, but the source is a finished graph "
            f"({graph.path or 'in memory'}). Remove them, or give the spec as the source."
        )
    return graph


def _followed_options(root: Path) -> dict[str, Any]:
    """A dataset that was built beside its spec follows it, if its options can be given again."""
    if not (root / SPEC_NAME).is_file():
        return {}
    manifest = Build.open(root).manifest
    options = manifest["options"]
    plain = options["partitioner"] in PARTITIONERS and "splitter" not in options
    return options if plain and not {"spread", "sources"} & set(manifest) else {}
