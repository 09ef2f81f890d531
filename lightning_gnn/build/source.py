"""Telling a spec from a built dataset."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lightning_gnn.build.dataset import SpecSource, build_dataset
from lightning_gnn.build.foreign import is_foreign
from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.storage import Build, is_dataset

Source = Graph | SpecSource


def open_source(source: Source, **build_options: Any) -> Graph:
    """The graph that `source` stands for, built first if need be. Options of None are unset."""
    options = {name: value for name, value in build_options.items() if value is not None}
    if not isinstance(source, Graph | Mapping | str | PathLike) and not is_foreign(source):
        raise InputError(
            "The source must be a Graph, the path of a spec or of a built dataset, or a sequence "
            f"of PyG graphs, not {type(source).__name__}. For tensors, use `Graph.from_tensors`."
        )
    if isinstance(source, Graph):
        graph = source
    elif not isinstance(source, str | PathLike) or not is_dataset(Path(source).expanduser()):
        return build_dataset(source, **options)
    elif (Path(source).expanduser() / "graph.yaml").is_file():
        # A dataset that was built beside its spec follows it, with the options that it had.
        built = Build.open(Path(source)).manifest["options"]
        return build_dataset(source, **{"root": source, **built, **options})
    else:
        graph = Graph.open(source)
    if options:
        raise InputError(
            f"The options {list(options)} apply to a spec, but the source is a finished graph "
            f"({graph.path or 'in memory'}). Remove them, or give the spec as the source."
        )
    return graph
