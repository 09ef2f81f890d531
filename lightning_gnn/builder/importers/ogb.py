"""The Open Graph Benchmark's layout."""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers import ogb_links
from lightning_gnn.builder.importers.raw import read_csv, read_npz, read_pickle, read_rows
from lightning_gnn.builder.importers.tables import (
    NODE,
    RELATION,
    Arrays,
    Columns,
    ends,
    parts_of,
    relation_name,
    split_codes,
)
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import Relation

# OGB keeps in its package which sets list each edge once. The name of the split tells them too.
_UNDIRECTED = ("sales_ranking", "species", "throughput", "target", "scaffold")
_INTEGERS = ("edge", "num-node-list", "num-edge-list", "node_year", "edge_year", "edge_reltype")
_NPZ_NAMES = {"num_nodes_list": "num-node-list", "num_edges_list": "num-edge-list"}
_NPZ_NAMES |= {"node_feat": "node-feat", "edge_feat": "edge-feat", "node_label": "node-label"}
_NPZ_NAMES |= {"graph_label": "graph-label"}


class _Raw:
    """The arrays of one folder, read when they are asked for."""

    def __init__(self, folder: Path, out: Arrays, prefix: str) -> None:
        self.folder, self._out, self._prefix = folder, out, prefix
        self._known: Columns = {}
        for i, path in enumerate(sorted(folder.glob("*.npz"))):
            for key, array in read_npz(path, out.folder / f"{prefix}-npz-{i}").items():
                self._known[_NPZ_NAMES.get(key, key)] = array
        if "edge_index" in self._known:
            self._known["edge"] = self._known.pop("edge_index").T

    def get(self, name: str) -> np.ndarray | None:
        if name not in self._known and (path := _csv(self.folder, name)):
            dtype = np.int64 if name in (*_INTEGERS, *ogb_links.SPLIT_NAMES) else np.float32
            width = 2 if name == "edge" else None
            self._known[name] = read_csv(
                path, dtype, self._out, f"{self._prefix}-raw-{name}", width
            )
        return self._known.get(name)

    def __getitem__(self, name: str) -> np.ndarray:
        if (array := self.get(name)) is None:
            raise InputError(f"{self.folder / name}.csv.gz is missing. Download the dataset again.")
        return array


def convert(path: Path, folder: Path) -> dict[str, Any]:
    out, split = Arrays(folder), _split_folder(path)
    raw = _Raw(path / "raw", out, "graph")
    typed = _csv(raw.folder, "num-node-dict")
    counts = _counts(typed) if typed else {NODE: _total(raw, "num-node-list")}
    tables = (
        {r: _edges(each) for r, each in _relations(raw, out, counts).items()}
        if typed
        else {RELATION: _edges(raw)}
    )
    spec: dict[str, Any] = {"nodes": {}, "edges": {}}
    collection = raw.get("graph-label") is not None or (not typed and raw["num-node-list"].size > 1)
    links = None if collection else ogb_links.load_splits(split)
    for i, (name, count) in enumerate(counts.items()):
        inputs, labels = raw, raw
        if typed:
            inputs = _Raw(_inside(raw.folder / "node-feat", name), out, f"inputs-{i}")
            labels = _Raw(_inside(raw.folder / "node-label", name), out, f"labels-{i}")
        entry: dict[str, Any] = {"count": count}
        spec["nodes"][name] = entry
        if (x := inputs.get("node-feat")) is not None:
            entry["features"] = _features(out, f"node-{i}-x", x, _is_molecular(split))
        if (year := inputs.get("node_year")) is not None:
            entry["time"] = out.save(f"node-{i}-year", year)
        if not collection and not links:
            entry |= _supervision(
                out, f"node-{i}", labels.get("node-label"), split, name if typed else None, count
            )
    if collection:
        spec["graphs"] = _collection(out, raw, split, spec["nodes"][NODE], tables[RELATION])
    # Of the sets that are split by time, only collab, with its weights, lists each edge once.
    collab = bool(links) and "weight" in tables.get(RELATION, {})
    for i, (relation, table) in enumerate(tables.items()):
        entry = (
            ogb_links.add_held_out(out, i, relation, list(tables), table, links) if links else {}
        )
        names = {key: out.save(f"edge-{i}-{key}", *v) for key, v in table.items() if key != "x"}
        entry |= ends(relation, names.pop("src"), names.pop("dst")) | names
        if "x" in table:
            x = out.load(out.save(f"edge-{i}-raw", *table["x"]))
            entry["features"] = _features(out, f"edge-{i}-x", x, _is_molecular(split))
        entry["undirected"] = not typed and (collab or getattr(split, "name", "") in _UNDIRECTED)
        name = relation_name(relation, tables)
        spec["edges"][name] = entry | ({"reverse": f"rev_{name}"} if typed else {})
    return spec


def _csv(folder: Path, name: str) -> Path | None:
    return next(
        (p for p in (folder / f"{name}.csv.gz", folder / f"{name}.csv") if p.is_file()), None
    )


def _inside(folder: Path, name: str) -> Path:
    if "/" in name or "\0" in name or name in ("", ".", ".."):
        raise InputError(f"{folder.parent} has the name {name!r}, which no folder can have.")
    return folder / name


def _split_folder(path: Path) -> Path | None:
    if len(found := sorted(each for each in path.glob("split/*") if each.is_dir())) > 1:
        raise InputError(f"{path}/split has {[each.name for each in found]}. Keep one.")
    return found[0] if found else None


def _is_molecular(split: Path | None) -> bool:
    return split is not None and split.name == "scaffold"


def _total(raw: _Raw, name: str) -> int:
    if (counts := raw[name]).dtype.kind not in "iu" or (counts.size and counts.min() < 0):
        raise InputError(f"{raw.folder / name} must hold counts. Download the dataset again.")
    return int(counts.sum(dtype=object))


def _counts(path: Path) -> dict[str, int]:
    rows = read_rows(path)
    if len(rows) != 2 or len(rows[0]) != len(rows[1]) or not all(map(str.isdecimal, rows[1])):
        raise InputError(f"{path} must have a row of node types over a row of counts.")
    return dict(zip(rows[0], map(int, rows[1])))


def _relations(raw: _Raw, out: Arrays, counts: dict[str, int]) -> dict[Relation, _Raw]:
    path, found = (
        _csv(raw.folder, "triplet-type-list") or raw.folder / "triplet-type-list.csv.gz",
        {},
    )
    for i, row in enumerate(read_rows(path)):
        if len(row) != 3 or not {row[0], row[2]} <= set(counts):
            raise InputError(f"{path}, line {i + 1}: {row} is no relation between {list(counts)}.")
        folder = _inside(raw.folder / "relations", "___".join(row))
        found[row[0], row[1], row[2]] = _Raw(folder, out, f"relation-{i}")
    return found


def _edges(raw: _Raw) -> dict[str, list[np.ndarray]]:
    """Each column as arrays to join."""
    if (pairs := raw["edge"]).shape != (due := _total(raw, "num-edge-list"), 2):
        raise InputError(
            f"{raw.folder}: the edges have the shape {pairs.shape}, where num-edge-list says "
            f"{due:,}. Download the dataset again."
        )
    table = {"src": [pairs[:, 0]], "dst": [pairs[:, 1]]}
    for key, name in (("x", "edge-feat"), ("weight", "edge_weight"), ("time", "edge_year")):
        if (values := raw.get(name)) is not None:
            table[key] = [values if key == "x" else values.reshape(-1)]
    return table


def _features(out: Arrays, name: str, x: np.ndarray, categorical: bool) -> list[Any]:
    """The columns of atoms and bonds number categories."""
    if not categorical or x.ndim != 2:
        return [out.save(name, x)]
    columns = [out.save(f"{name}-{i}", column) for i, column in enumerate(x.T)]
    return [{"column": columns, "categorical": True}]


def _supervision(
    out: Arrays,
    name: str,
    y: np.ndarray | None,
    split: Path | None,
    node_type: str | None,
    count: int,
) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    if y is not None:
        whole = all((np.isnan(p) | (np.floor(p) == p)).all() for p in parts_of(y))
        entry["label"] = out.label(f"{name}-y", y, classes=whole)
    ids = {}
    if split and (pickled := split / "split_dict.pt").is_file():
        for own, given in ogb_links.by_split(pickled, read_pickle(pickled)).items():
            given = given.get(node_type, []) if isinstance(given, dict) else given
            ids[own] = (pickled, given)
    elif split:
        raw = _Raw(_inside(split, node_type) if node_type else split, out, f"{name}-split")
        if not node_type or raw.folder.is_dir():
            ids = {
                own: (raw.folder / file, raw[file]) for file, own in ogb_links.SPLIT_NAMES.items()
            }
    return entry | ({"split": out.splits(f"{name}-split", split_codes(count, ids))} if ids else {})


def _collection(
    out: Arrays,
    raw: _Raw,
    split: Path | None,
    nodes: dict[str, Any],
    edges: dict[str, list[np.ndarray]],
) -> dict[str, Any]:
    """Also gives the nodes their graphs, and the edges ids that run through all graphs."""
    sizes, degrees = raw["num-node-list"].reshape(-1), raw["num-edge-list"].reshape(-1)
    if len(sizes) != len(degrees):
        raise InputError(f"{raw.folder}: num-node-list and num-edge-list differ in length.")
    firsts, graph_ends = np.cumsum(sizes) - sizes, np.cumsum(degrees)
    starts = range(0, max(nodes["count"], 1), step := 1 << 20)
    rows = (np.arange(start, min(start + step, nodes["count"])) for start in starts)
    nodes["graph"] = out.stream(
        "node-graph", (np.searchsorted(firsts, r, "right") - 1 for r in rows)
    )
    for end in ("src", "dst"):
        (local,) = edges[end]
        rows = (
            np.arange(start, min(start + step, len(local)))
            for start in range(0, len(local) + 1, step)
        )
        parts = (local[r] + firsts[np.searchsorted(graph_ends, r, "right")] for r in rows)
        edges[end] = [out.load(out.stream(f"joined-{end}", parts))]
    return {"count": len(sizes)} | _supervision(
        out, "graph", raw.get("graph-label"), split, None, len(sizes)
    )
