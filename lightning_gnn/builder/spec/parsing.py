"""Checking a spec's types and relations, before any table is read."""

from collections.abc import Mapping
from typing import Any

from lightning_gnn.builder.sources.resolver import FileResolver
from lightning_gnn.builder.spec.fields import ROW_NUMBER, EdgeSpec, Endpoint, NodeSpec, Spec
from lightning_gnn.builder.spec.table_keys import (
    FILE_KEYS,
    TABLE_KEYS,
    as_name,
    optional_name,
    table_keys,
)
from lightning_gnn.errors import InputError, check_choice, check_keys
from lightning_gnn.graph.schema import DIRECTIONS, LABEL_EDGES
from lightning_gnn.graph.splits import SplitRule

_LABEL_TABLES = (*LABEL_EDGES, "val_negatives", "test_negatives")
_NODE_KEYS = (*TABLE_KEYS, "id", "count")
_EDGE_KEYS = (*TABLE_KEYS, "src", "dst", "undirected", "reverse", "weight", "unknown", "anchors")


def parse_spec(
    plain: Mapping[str, Any], place: str, resolver: FileResolver, inference: bool
) -> Spec:
    check_keys(place, plain, ("nodes", "edges", "graphs", "direction"))
    check_choice(f"{place}: direction", plain.get("direction", "in"), DIRECTIONS)
    outward = plain.get("direction") == "out"
    for key in ("nodes", "edges"):
        if not isinstance(plain.get(key), Mapping) or not plain[key]:
            raise InputError(f"{place}: `{key}` must map at least one name to its table.")
        for name in plain[key]:
            as_name(f"{place}: {key}", name)
    plain = _for_inference(plain) if inference else plain
    # Sorted, so that reordering the spec changes nothing.
    nodes = {
        n: _node(v or {}, f"{place}: nodes.{n}", resolver)
        for n, v in sorted(plain["nodes"].items())
    }
    edges = {
        name: _edge(value, f"{place}: edges.{name}", resolver, nodes)
        for name, value in sorted(plain["edges"].items())
    }
    names = list(edges)
    for edge in edges.values():
        if edge.reverse in names:
            raise InputError(f"{edge.place}.reverse: {edge.reverse!r} is taken. Use a new name.")
        names += [edge.reverse] if edge.reverse else []
    linked = {end.type for edge in edges.values() for end in (edge.src, edge.dst)}
    for name, node in nodes.items():
        if not node.has_rows and name not in linked:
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
    return Spec(
        nodes, edges, outward, _node(plain.get("graphs") or {}, f"{place}: graphs", resolver)
    )


def _for_inference(plain: Mapping[str, Any]) -> dict[str, Any]:
    """Without splits and label tables, whose columns and files may then be absent."""

    def bare(table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        return {key: value for key, value in table.items() if key not in ("split", *_LABEL_TABLES)}

    tables = {key: {n: bare(t) for n, t in plain[key].items()} for key in ("nodes", "edges")}
    return {**plain, **tables, "graphs": bare(plain.get("graphs"))}


def _node(plain: Mapping[str, Any], place: str, resolver: FileResolver) -> NodeSpec:
    check_keys(place, plain, (*_NODE_KEYS, "graph", "partition"))
    if not plain:
        return NodeSpec(place=place)
    own: Any = {key: optional_name(plain, key, place) for key in ("id", "graph", "partition")}
    table = table_keys(plain, place, resolver, own.values())
    own["id"] = as_name(f"{place}.id", own["id"]) if table["files"] else own["id"] or ROW_NUMBER
    return NodeSpec(**table, **own)


def _edge(
    plain: Mapping[str, Any], place: str, resolver: FileResolver, nodes: Mapping[str, Any]
) -> EdgeSpec:
    check_keys(place, plain, (*_EDGE_KEYS, *_LABEL_TABLES))
    src, dst = (_endpoint(plain.get(key), f"{place}.{key}", nodes) for key in ("src", "dst"))
    undirected, reverse = plain.get("undirected", False), optional_name(plain, "reverse", place)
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
        **table_keys(plain, place, resolver, [src.column, dst.column]),
        src=src,
        dst=dst,
        undirected=bool(undirected),
        reverse=reverse,
        unknown=plain.get("unknown", "error"),
        anchors=_anchors(plain.get("anchors") or {}, f"{place}.anchors"),
    )
    for name in filter(plain.get, _LABEL_TABLES):
        keys = (*FILE_KEYS, "src", "dst", *["pooled"] * (name not in LABEL_EDGES))
        check_keys(f"{place}.{name}", table := plain[name], keys)
        check_choice(f"{place}.{name}.pooled", table.get("pooled", False), (True, False))
        stored = name.replace("negatives", "pool") if table.get("pooled") else name
        edge.label_edges[stored] = _label_edges(table, f"{place}.{name}", resolver, edge)
    return edge


def _label_edges(plain: Any, place: str, resolver: FileResolver, edge: EdgeSpec) -> EdgeSpec:
    """`src` and `dst` are columns, by default the relation's own, or `{type, column}`."""
    ends = []
    for key, end in (("src", edge.src), ("dst", edge.dst)):
        given = plain.get(key, end.column)
        given = given if isinstance(given, Mapping) else {"column": given}
        ends.append(_endpoint({"type": end.type, **given}, f"{place}.{key}", {end.type: None}))
    table = table_keys(plain, place, resolver, [end.column for end in ends])
    return EdgeSpec(**table, src=ends[0], dst=ends[1], unknown=edge.unknown)


def _anchors(plain: Any, place: str) -> dict[str, Any]:
    check_keys(place, plain, ("split", "fraction"))
    if "split" in plain:
        SplitRule.parse(f"{place}.split", plain["split"])
    fraction = plain.get("fraction", 1)
    if type(fraction) not in (int, float) or not 0 < fraction <= 1:
        raise InputError(f"{place}.fraction must be above 0 and at most 1, not {fraction!r}.")
    return {key: dict(value) if key == "split" else value for key, value in sorted(plain.items())}


def _endpoint(plain: Any, place: str, nodes: Mapping[str, Any]) -> Endpoint:
    check_keys(place, plain, ("type", "column"))
    check_choice(f"{place}.type", plain.get("type"), nodes)
    return Endpoint(plain["type"], as_name(f"{place}.column", plain.get("column")))
