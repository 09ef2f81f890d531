"""The dataset spec: parsing and checking, before any table is read."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lightning_gnn.errors import InputError, check_choice, check_keys
from lightning_gnn.graph.schema import DIRECTIONS, LABEL_EDGES, LABEL_KINDS
from lightning_gnn.graph.splits import SplitRule

_TABLE_KEYS = ("files", "columns", "features", "label", "split", "time", "dtype")
_DTYPES = ("int8", "bfloat16", "float16", "float32", "float64")
_NODE_KEYS = (*_TABLE_KEYS, "id")
_EDGE_KEYS = (
    *_TABLE_KEYS,
    "src",
    "dst",
    "undirected",
    "reverse",
    "weight",
    "unknown",
    *LABEL_EDGES,
)


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    place: str  # for messages: the spec's file and this entry's key
    files: tuple[Path, ...] = ()
    columns: tuple[str, ...] = ()
    features: dict[str, tuple[str, ...]] = field(default_factory=dict)
    label: tuple[str, ...] = ()
    label_kind: str | None = None
    split: str | SplitRule | None = None
    time: str | None = None
    weight: str | None = None
    dtype: str | None = None


@dataclass(frozen=True, kw_only=True)
class NodeSpec(TableSpec):
    id: str = ""
    graph: str | None = None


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


@dataclass(frozen=True)
class Spec:
    nodes: dict[str, NodeSpec]
    edges: dict[str, EdgeSpec]
    outward: bool  # whether samplers follow out-edges
    graphs: NodeSpec | None = None  # of a collection of small graphs


class _Loader(yaml.SafeLoader):
    """YAML keeps the last of two equal keys, which would drop a whole table silently."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"duplicate key {key.value!r}", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_spec(source: Any) -> Spec:
    """Paths are relative to the spec's file; for a mapping, to the working directory."""
    if isinstance(source, Mapping):
        return _parse(source, "spec", Path.cwd())
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "graph.yaml"
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the path of a spec or of a built dataset.")
    try:
        with path.open("rb") as file:
            plain = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not a YAML spec: {error}") from None
    if not isinstance(plain, Mapping):
        raise InputError(f"{path} is not a spec. Write a YAML file with `nodes` and `edges`.")
    return _parse(plain, str(path), path.absolute().parent)


def _parse(plain: Mapping[str, Any], place: str, base: Path) -> Spec:
    check_keys(place, plain, ("nodes", "edges", "graphs", "direction"))
    check_choice(f"{place}: direction", plain.get("direction", "in"), DIRECTIONS)
    outward = plain.get("direction") == "out"
    for key in ("nodes", "edges"):
        if not isinstance(plain.get(key), Mapping) or not plain[key]:
            raise InputError(f"{place}: `{key}` must map at least one name to its table.")
        for name in plain[key]:
            _name(f"{place}: {key}", name)
    # Sorted, so that reordering the spec changes nothing.
    nodes = {
        n: _node(v or {}, f"{place}: nodes.{n}", base) for n, v in sorted(plain["nodes"].items())
    }
    edges = {
        name: _edge(value, f"{place}: edges.{name}", base, nodes)
        for name, value in sorted(plain["edges"].items())
    }
    names = list(edges)
    for edge in edges.values():
        if edge.reverse in names:
            raise InputError(f"{edge.place}.reverse: {edge.reverse!r} is taken. Use a new name.")
        names += [edge.reverse] if edge.reverse else []
    linked = {end.type for edge in edges.values() for end in (edge.src, edge.dst)}
    for name, node in nodes.items():
        if not node.files and name not in linked:
            raise InputError(f"{node.place} has no `files` and is in no relation. Remove it.")
    if plain.get("graphs") is None and not any(node.graph for node in nodes.values()):
        return Spec(nodes, edges, outward)
    for node in nodes.values():
        if not node.graph:
            raise InputError(
                f"{node.place}.graph is missing. In a collection of small graphs, every node type "
                "needs a table with a column that names each node's graph."
            )
    check_keys(f"{place}: graphs", plain.get("graphs") or {}, _NODE_KEYS)
    return Spec(nodes, edges, outward, _node(plain.get("graphs") or {}, f"{place}: graphs", base))


def _node(plain: Mapping[str, Any], place: str, base: Path) -> NodeSpec:
    check_keys(place, plain, (*_NODE_KEYS, "graph"))
    if not plain:
        return NodeSpec(place=place)
    table, graph = _table(plain, place, base), _optional(plain, "graph", place)
    return NodeSpec(**table, id=_name(f"{place}.id", plain.get("id")), graph=graph)


def _edge(plain: Mapping[str, Any], place: str, base: Path, nodes: Mapping[str, Any]) -> EdgeSpec:
    check_keys(place, plain, _EDGE_KEYS)
    src, dst = (_endpoint(plain.get(key), f"{place}.{key}", nodes) for key in ("src", "dst"))
    undirected, reverse = plain.get("undirected", False), _optional(plain, "reverse", place)
    check_choice(f"{place}.undirected", undirected, (True, False))
    check_choice(f"{place}.unknown", plain.get("unknown", "error"), ("error", "drop", "create"))
    if undirected and reverse:
        raise InputError(f"{place} has both `undirected` and `reverse`. Keep one.")
    if undirected and src.type != dst.type:
        raise InputError(
            f"{place} joins {src.type!r} to {dst.type!r}, so it cannot be `undirected`. "
            "Use `reverse: NAME` to add the opposite edges."
        )
    edge = EdgeSpec(
        **_table(plain, place, base),
        src=src,
        dst=dst,
        undirected=bool(undirected),
        reverse=reverse,
        unknown=plain.get("unknown", "error"),
    )
    for name in filter(plain.get, LABEL_EDGES):
        edge.label_edges[name] = _label_edges(plain[name], f"{place}.{name}", base, edge)
    return edge


def _label_edges(plain: Any, place: str, base: Path, edge: EdgeSpec) -> EdgeSpec:
    """`src` and `dst` are columns, by default the relation's own, or `{type, column}`."""
    check_keys(place, plain, ("files", "columns", "src", "dst"))
    ends = []
    for key, end in (("src", edge.src), ("dst", edge.dst)):
        given = plain.get(key, end.column)
        given = given if isinstance(given, Mapping) else {"column": given}
        ends.append(_endpoint({"type": end.type, **given}, f"{place}.{key}", {end.type: None}))
    return EdgeSpec(**_table(plain, place, base), src=ends[0], dst=ends[1], unknown=edge.unknown)


def _endpoint(plain: Any, place: str, nodes: Mapping[str, Any]) -> Endpoint:
    check_keys(place, plain, ("type", "column"))
    check_choice(f"{place}.type", plain.get("type"), nodes)
    return Endpoint(plain["type"], _name(f"{place}.column", plain.get("column")))


def _table(plain: Mapping[str, Any], place: str, base: Path) -> dict[str, Any]:
    features = plain.get("features") or {}
    features = features if isinstance(features, Mapping) else {"x": features}
    label, kind = plain.get("label"), None
    if isinstance(label, Mapping):
        check_keys(f"{place}.label", label, ("column", "kind"))
        kind = label.get("kind")
        label = _names(f"{place}.label.column", label.get("column"))
        check_choice(f"{place}.label.kind", kind, LABEL_KINDS)
    if "dtype" in plain:
        check_choice(f"{place}.dtype", plain["dtype"], _DTYPES)
    return {
        "place": place,
        "files": _files(plain.get("files"), f"{place}.files", base),
        "columns": _names(f"{place}.columns", plain["columns"]) if "columns" in plain else (),
        "features": {
            _name(f"{place}.features", name): _names(f"{place}.features", columns)
            for name, columns in features.items()
        },
        "label": () if label is None else _names(f"{place}.label", label),
        "label_kind": kind,
        "split": _split(plain, f"{place}.split"),
        "time": _optional(plain, "time", place),
        "weight": _optional(plain, "weight", place),
        "dtype": plain.get("dtype"),
    }


def _split(table: Mapping[str, Any], place: str) -> str | SplitRule | None:
    plain = table.get("split")
    if not isinstance(plain, Mapping):
        return None if plain is None else _name(place, plain)
    rule = SplitRule.parse(place, plain)
    if rule.by == "time" and table.get("time") is None:
        raise InputError(f"{place} is by time. Name the table's `time` column too.")
    return rule


def _files(plain: Any, place: str, base: Path) -> tuple[Path, ...]:
    files: list[Path] = []
    patterns = plain if isinstance(plain, list | tuple) else [plain]
    for pattern in _names(place, [str(p) if isinstance(p, Path) else p for p in patterns]):
        if "://" in pattern:
            raise InputError(f"{place}: {pattern!r} is a URL. Download it and give its path.")
        pattern = os.path.expanduser(pattern)
        literal = (base / pattern).is_file()
        matches = (
            [pattern] if literal else sorted(glob.glob(pattern, root_dir=base, recursive=True))
        )
        found = [base / match for match in matches if (base / match).is_file()]
        if not found:
            raise InputError(
                f"{place}: no file matches {pattern!r} (looked for {base / pattern}). "
                "Give a file, or a glob such as `folder/*.parquet`, relative to the spec."
            )
        files += found
    return tuple(dict.fromkeys(files))


def _optional(plain: Mapping[str, Any], key: str, place: str) -> str | None:
    return None if plain.get(key) is None else _name(f"{place}.{key}", plain[key])


def _names(place: str, value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) and value else [value]
    return tuple(_name(place, item) for item in values)


def _name(place: str, value: Any) -> str:
    if value is None:
        raise InputError(f"{place} is missing. Add it.")
    if not isinstance(value, str) or not value:
        raise InputError(f"{place} must be a name, not {value!r}. Quote it if it is one.")
    return value
