"""The options of `build_dataset` as a type, for what passes them on. LightningCLI reads it."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypedDict

from lightning_gnn.builder.plugins import Partitioner, Splitter


class BuildKeywords(TypedDict, total=False):
    root: str | PathLike | None
    partitions: int | None
    partitioner: str | PathLike | Partitioner | None
    splitter: Splitter | Sequence[Splitter] | None
    inference: bool
    encode_like: Any
    spread: bool | int
    memory_limit: int | str | None
    parallel: bool | None
    node_reading: Mapping[str, int | None] | None
    edge_reading: Mapping[str, int | None] | None
    force: bool
    progress: bool
