"""Datasets of the Open Graph Benchmark, as they are downloaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers import ogb_links
from lightning_gnn.builder.importers.raw import (
    read_csv,
    read_npz,
    read_pickle,
    read_rows,
    restore_blank_rows,
)
from lightning_gnn.builder.importers.tables import (
    NODE,
    RELATION,
    ArrayWriter,
    Columns,
    check_node_count,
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
_NPZ_NAMES = {
    "num_nodes_list": "num-node-list",
    "num_edges_list": "num-edge-list",
    "node_feat": "node-feat",
    "edge_feat": "edge-feat",
    "node_label": "node-label",
    "graph_label": "graph-label",
}
_STEP = 1 << 20  # rows at a time
EdgeTable = dict[str, list[np.ndarray]]  # each column as a list of arrays to concatenate


class _RawFolder:
    """The arrays of one folder, read when they are asked for."""

    def __init__(self, folder: Path, out: ArrayWriter, prefix: str) -> None:
        self.folder = folder
        self._out = out
        self._prefix = prefix
        self._known: Columns = {}
        for i, path in enumerate(sorted(folder.glob("*.npz"))):
            for key, array in read_npz(path, out.folder / f"{prefix}-npz-{i}").items():
                self._known[_NPZ_NAMES.get(key, key)] = array
        if "edge_index" in self._known:
            self._known["edge"] = self._known.pop("edge_index").T

    def get(self, name: str) -> np.ndarray | None:
        if name in self._known:
            return self._known[name]
        path = _csv(self.folder, name)
        if not path:
            return None
        dtype = np.int64 if name in (*_INTEGERS, *ogb_links.SPLIT_NAMES) else np.float32
        width = 2 if name == "edge" else None
        self._known[name] = read_csv(path, dtype, self._out, f"{self._prefix}-raw-{name}", width)
        return self._known[name]

    def labels(self, name: str, count: int) -> np.ndarray | None:
        """Return the labels of `count` nodes or graphs, with NaN in the blank places."""
        rows = self.get(name)
        path = _csv(self.folder, name)
        if rows is None or path is None or len(rows) >= count:
            return rows
        return restore_blank_rows(path, rows, self._out, f"{self._prefix}-all-{name}")[:count]

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.get(name)
        if array is None:
            raise InputError(f"{self.folder / name}.csv.gz is missing. Download the dataset again.")
        return array


def convert(path: Path, folder: Path) -> dict[str, Any]:
    """Write the dataset at `path` as tables into `folder`, and return their spec."""
    out = ArrayWriter(folder)
    split = _split_folder(path)
    raw = _RawFolder(path / "raw", out, "graph")
    counts_file = _csv(raw.folder, "num-node-dict")
    is_hetero = counts_file is not None
    if counts_file:
        counts = _counts(counts_file)
        tables = {key: _edges(each) for key, each in _relations(raw, out, counts).items()}
    else:
        counts = {NODE: _total(raw, "num-node-list")}
        tables = {RELATION: _edges(raw)}
    has_graph_labels = raw.get("graph-label") is not None
    is_collection = has_graph_labels or (not is_hetero and raw["num-node-list"].size > 1)
    links = None if is_collection else ogb_links.load_splits(split)

    num_edges = sum(len(table["src"][0]) for table in tables.values())
    spec: dict[str, Any] = {"nodes": {}, "edges": {}}
    for i, (name, count) in enumerate(counts.items()):
        inputs = raw
        labels = raw
        if is_hetero:
            inputs = _RawFolder(_inside(raw.folder / "node-feat", name), out, f"inputs-{i}")
            labels = _RawFolder(_inside(raw.folder / "node-label", name), out, f"labels-{i}")
        entry: dict[str, Any] = {"count": count}
        x = inputs.get("node-feat")
        check_node_count(raw.folder, count, num_edges + (0 if x is None else len(x)))
        if x is not None:
            entry["features"] = _features(out, f"node-{i}-x", x, _is_molecular(split))
        year = inputs.get("node_year")
        if year is not None:
            entry["time"] = out.save(f"node-{i}-year", year)
        if not is_collection and not links:
            y = labels.labels("node-label", count)
            entry |= _supervision(out, f"node-{i}", y, split, name if is_hetero else None, count)
        spec["nodes"][name] = entry
    if is_collection:
        spec["graphs"] = _collection(out, raw, split, spec["nodes"][NODE], tables[RELATION])

    # Of the sets that are split by time, only collab, with its weights, lists each edge once.
    is_collab = bool(links) and "weight" in tables.get(RELATION, {})
    lists_edges_once = is_collab or (split is not None and split.name in _UNDIRECTED)
    for i, (relation, table) in enumerate(tables.items()):
        entry = {}
        if links:
            entry |= ogb_links.add_held_out(out, i, relation, list(tables), table, links)
        entry |= _save_edges(out, f"edge-{i}", relation, table, _is_molecular(split))
        entry["undirected"] = lists_edges_once and not is_hetero
        name = relation_name(relation, tables)
        if is_hetero:
            entry["reverse"] = f"rev_{name}"
        spec["edges"][name] = entry
    return spec


def _save_edges(
    out: ArrayWriter, prefix: str, relation: Relation, table: EdgeTable, categorical: bool
) -> dict[str, Any]:
    files = {key: out.save(f"{prefix}-{key}", *parts) for key, parts in table.items() if key != "x"}
    src = files.pop("src")
    dst = files.pop("dst")
    entry = ends(relation, src, dst) | files
    if "x" in table:
        x = out.load(out.save(f"{prefix}-raw", *table["x"]))
        entry["features"] = _features(out, f"{prefix}-x", x, categorical)
    return entry


def _csv(folder: Path, name: str) -> Path | None:
    for path in (folder / f"{name}.csv.gz", folder / f"{name}.csv"):
        if path.is_file():
            return path
    return None


def _inside(folder: Path, name: str) -> Path:
    if "/" in name or "\0" in name or name in ("", ".", ".."):
        raise InputError(f"{folder.parent} has the name {name!r}, which no folder can have.")
    return folder / name


def _split_folder(path: Path) -> Path | None:
    found = sorted(each for each in path.glob("split/*") if each.is_dir())
    if len(found) > 1:
        raise InputError(
            f"{path}/split has {[each.name for each in found]}. Move all but one out of it."
        )
    return found[0] if found else None


def _is_molecular(split: Path | None) -> bool:
    return split is not None and split.name == "scaffold"


def _total(raw: _RawFolder, name: str) -> int:
    counts = raw[name]
    if counts.dtype.kind not in "iu" or (counts.size and counts.min() < 0):
        raise InputError(f"{raw.folder / name} must hold counts. Download the dataset again.")
    return int(counts.sum(dtype=object))


def _counts(path: Path) -> dict[str, int]:
    rows = read_rows(path)
    if len(rows) != 2 or len(rows[0]) != len(rows[1]) or not all(map(str.isdecimal, rows[1])):
        raise InputError(f"{path} must have a row of node types over a row of counts.")
    return dict(zip(rows[0], map(int, rows[1])))


def _relations(
    raw: _RawFolder, out: ArrayWriter, counts: dict[str, int]
) -> dict[Relation, _RawFolder]:
    path = _csv(raw.folder, "triplet-type-list") or raw.folder / "triplet-type-list.csv.gz"
    found = {}
    for i, row in enumerate(read_rows(path)):
        if len(row) != 3 or not {row[0], row[2]} <= set(counts):
            raise InputError(f"{path}, line {i + 1}: {row} is no relation between {list(counts)}.")
        folder = _inside(raw.folder / "relations", "___".join(row))
        found[row[0], row[1], row[2]] = _RawFolder(folder, out, f"relation-{i}")
    return found


def _edges(raw: _RawFolder) -> EdgeTable:
    pairs = raw["edge"]
    expected = _total(raw, "num-edge-list")
    if pairs.shape != (expected, 2):
        raise InputError(
            f"{raw.folder}: the edges have the shape {pairs.shape}, where num-edge-list says "
            f"{expected:,}. Download the dataset again."
        )
    table = {"src": [pairs[:, 0]], "dst": [pairs[:, 1]]}
    for key, name in (("x", "edge-feat"), ("weight", "edge_weight"), ("time", "edge_year")):
        values = raw.get(name)
        if values is not None:
            table[key] = [values if key == "x" else values.reshape(-1)]
    return table


def _features(out: ArrayWriter, name: str, x: np.ndarray, categorical: bool) -> list[Any]:
    """Save features for the spec. Those of atoms and bonds are `categorical`, column by column."""
    if not categorical or x.ndim != 2:
        return [out.save(name, x)]
    columns = [out.save(f"{name}-{i}", column) for i, column in enumerate(x.T)]
    return [{"column": columns, "categorical": True}]


def _supervision(
    out: ArrayWriter,
    name: str,
    y: np.ndarray | None,
    split: Path | None,
    node_type: str | None,
    count: int,
) -> dict[str, Any]:
    """Save the labels `y` and the split of `count` nodes or graphs, and return their entries."""
    entry: dict[str, Any] = {}
    if y is not None:
        whole = all((np.isnan(p) | (np.floor(p) == p)).all() for p in parts_of(y))
        entry["label"] = out.label(f"{name}-y", y, classes=whole)
    ids = _split_ids(out, name, split, node_type) if split else {}
    if ids:
        entry["split"] = out.splits(f"{name}-split", split_codes(count, ids))
    return entry


def _split_ids(
    out: ArrayWriter, name: str, folder: Path, node_type: str | None
) -> dict[str, tuple[Path, Any]]:
    """Return each split's ids, with the file that they are from."""
    ids = {}
    pickled = folder / "split_dict.pt"
    if pickled.is_file():
        for split, given in ogb_links.by_split(pickled, read_pickle(pickled)).items():
            if isinstance(given, dict):
                given = given.get(node_type, [])
            ids[split] = (pickled, given)
        return ids
    raw = _RawFolder(_inside(folder, node_type) if node_type else folder, out, f"{name}-split")
    if not node_type or raw.folder.is_dir():
        for file, split in ogb_links.SPLIT_NAMES.items():
            ids[split] = (raw.folder / file, raw[file])
    return ids


def _collection(
    out: ArrayWriter, raw: _RawFolder, split: Path | None, nodes: dict[str, Any], edges: EdgeTable
) -> dict[str, Any]:
    """Return the spec's `graphs`.

    It also adds `graph` to the entry `nodes`, and makes the ids in `edges` run through all graphs.
    """
    node_counts = raw["num-node-list"].reshape(-1)
    edge_counts = raw["num-edge-list"].reshape(-1)
    if len(node_counts) != len(edge_counts):
        raise InputError(f"{raw.folder}: num-node-list and num-edge-list differ in length.")
    node_starts = np.cumsum(node_counts) - node_counts
    edge_ends = np.cumsum(edge_counts)

    def graph_ids() -> Iterator[np.ndarray]:
        for rows in _row_numbers(nodes["count"]):
            yield np.searchsorted(node_starts, rows, "right") - 1

    def global_ids(local_ids: np.ndarray) -> Iterator[np.ndarray]:
        for rows in _row_numbers(len(local_ids)):
            yield local_ids[rows] + node_starts[np.searchsorted(edge_ends, rows, "right")]

    nodes["graph"] = out.stream("node-graph", graph_ids())
    for end in ("src", "dst"):
        (local_ids,) = edges[end]
        edges[end] = [out.load(out.stream(f"joined-{end}", global_ids(local_ids)))]
    count = len(node_counts)
    y = raw.labels("graph-label", count)
    return {"count": count} | _supervision(out, "graph", y, split, None, count)


def _row_numbers(count: int) -> Iterator[np.ndarray]:
    """Yield `range(count)` in parts, of which there is at least one."""
    for start in range(0, max(count, 1), _STEP):
        yield np.arange(start, min(start + _STEP, count))
