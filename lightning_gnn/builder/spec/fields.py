"""The fields of a dataset spec. `parsing.parse_spec` fills them in.

A fingerprint hashes these fields in order, so one that is added must be listed in `LATER_FIELDS`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lightning_gnn.builder.sources.files import File
from lightning_gnn.graph.splits import SplitRule

FORMATS = {
    "csv": (".csv", ".tsv", ".txt", ".tab", ".edges", ".edgelist"),
    "parquet": (".parquet", ".pq"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "tfrecord": (".tfrecord", ".tfrecords"),
}
# Hashed only where set: a checkpoint resumes only on the fingerprint that it was trained on.
LATER_FIELDS = frozenset(
    [
        "graph",
        "graphs",
        "label_edges",
        "outward",
        "format",
        "encoding",
        "delimiter",
        "decimal",
        "arrays",
        "recipes",
        "time_format",
        "count",
        "partition",
        "anchors",
        "missing",
        "pads_short_rows",
        "separators",
        "time_unit",
    ]
)
TIME_UNITS = ("s", "ms", "us", "ns", "days", "spreadsheet", "steps")
ROW_NUMBER = ""  # the id column of a table that has none


@dataclass(frozen=True)
class Recipe:
    """How a column becomes part of a feature."""

    categorical: bool = False
    standardize: bool = False
    fill: Any = None  # "mean", a number, or a category


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    place: str  # for messages: the spec's file and this entry's key
    files: tuple[File, ...] = ()
    columns: tuple[str, ...] = ()
    features: dict[str, tuple[str, ...]] = field(default_factory=dict)
    label: tuple[str, ...] = ()
    label_kind: str | None = None
    split: str | SplitRule | None = None
    time: str | None = None
    weight: str | None = None
    dtype: str | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    arrays: dict[str, File] = field(default_factory=dict)  # the columns that are .npy files
    recipes: dict[str, dict[str, Recipe]] = field(default_factory=dict)  # by feature and column
    time_format: str | None = None
    count: int | None = None  # of rows, where there are no files
    missing: tuple[str, ...] = ()  # spellings of an empty cell
    pads_short_rows: bool = False
    separators: dict[str, str] = field(default_factory=dict)  # by column; "" where it has no lists
    time_unit: str | None = None
    # By file, the cells that its folders' names state. Renaming one must change the fingerprint.
    partition_cells: tuple[dict[str, str], ...] = ()

    @property
    def has_rows(self) -> bool:
        return bool(self.files or self.arrays) or self.count is not None

    @property
    def numeric_columns(self) -> set[str]:
        """The columns whose cells may each be read as one number."""
        names = set()
        for feature, columns in self.features.items():
            recipes = self.recipes.get(feature, {})
            for column in columns:
                if not recipes.get(column, Recipe()).categorical:
                    names.add(column)
        holds_names = self.label_kind in ("class", "multilabel") and len(self.label) == 1
        if not holds_names:
            names.update(self.label)
        if self.weight:
            names.add(self.weight)
        return {name for name in names if not self.separators.get(name)}

    @property
    def feature_and_label_columns(self) -> set[str]:
        return set(self.label).union(*self.features.values())


@dataclass(frozen=True, kw_only=True)
class NodeSpec(TableSpec):
    id: str = ROW_NUMBER
    graph: str | None = None
    partition: str | None = None


@dataclass(frozen=True)
class Endpoint:
    type: str
    column: str


@dataclass(frozen=True, kw_only=True)
class EdgeSpec(TableSpec):
    src: Endpoint
    dst: Endpoint
    undirected: bool = False
    reverse: str | None = None
    unknown: str
    label_edges: dict[str, EdgeSpec] = field(default_factory=dict)
    anchors: dict[str, Any] = field(default_factory=dict)  # defaults for an anchor task


@dataclass(frozen=True)
class Spec:
    nodes: dict[str, NodeSpec]
    edges: dict[str, EdgeSpec]
    outward: bool  # whether samplers follow out-edges
    graphs: NodeSpec | None = None  # of a collection of small graphs

    @property
    def tables(self) -> list[TableSpec]:
        tables: list[TableSpec] = [*self.nodes.values(), *self.edges.values()]
        for edge in self.edges.values():
            tables += edge.label_edges.values()
        if self.graphs:
            tables.append(self.graphs)
        return tables

    @property
    def files(self) -> list[File]:
        return [file for table in self.tables for file in (*table.files, *table.arrays.values())]
