"""GraphBolt's on-disk datasets, in their raw form."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers.graphbolt_tasks import SeedSets, link_task, node_task
from lightning_gnn.builder.importers.raw import read_csv, read_pickle
from lightning_gnn.builder.importers.tables import (
    NODE,
    RELATION,
    ArrayWriter,
    check_node_count,
    ends,
    relation_name,
    to_numpy,
)
from lightning_gnn.builder.readers.arrays import map_array
from lightning_gnn.builder.spec.yaml_loader import read_yaml
from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.schema import Relation

log = logging.getLogger(__name__)
METADATA = "metadata.yaml"
_SETS = {"train_set": "train", "validation_set": "val", "test_set": "test"}
_INPUTS = ("x", "feat", "feature", "features")
_SEEDS = ("seeds", "seed_nodes", "node_pairs")


def files(path: Path) -> list[Path]:
    """List the dataset's metadata and every file that it names."""

    def named(value: Any) -> Iterator[Path]:
        if isinstance(value, Mapping):
            if isinstance(value.get("path"), str):
                yield path / value["path"]
            for each in value.values():
                yield from named(each)
        elif isinstance(value, list):
            for each in value:
                yield from named(each)

    found = named(read_yaml(str(path / METADATA)))
    return [path / METADATA, *(each for each in found if each.is_file())]


def convert(path: Path, folder: Path) -> dict[str, Any]:
    try:
        return _Dataset(path, ArrayWriter(folder)).spec(read_yaml(str(path / METADATA)))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path / METADATA} is no GraphBolt dataset, or is damaged at the entry {error}."
        ) from None


class _Dataset:
    def __init__(self, path: Path, out: ArrayWriter) -> None:
        self._path = path
        self._out = out
        self._place = str(path / METADATA)

    def spec(self, meta: Mapping[str, Any]) -> dict[str, Any]:
        if "graph" not in meta and "graph_topology" in meta:
            raise InputError(
                f"{self._path} is preprocessed, which needs DGL. Name the folder above."
            )
        graph = meta["graph"]
        out = self._out
        counts = {}
        for node in graph["nodes"]:
            name = node.get("type") or NODE
            counts[name] = check_int(f"{self._place}: num", node["num"], 0)
        pairs = {}
        for i, edge in enumerate(graph["edges"]):
            relation = self._relation(edge.get("type"), counts)
            pairs[relation] = self._edges(edge, i)
        features: dict[Any, dict[str, np.ndarray]] = defaultdict(dict)
        for entry in [*(meta.get("feature_data") or ()), *(graph.get("feature_data") or ())]:
            if entry["domain"] == "graph":
                log.warning("%s: the graph's feature %r is not read.", self._place, entry["name"])
                continue
            key = self._key(entry.get("type"), entry["domain"] == "edge", counts, pairs)
            features[key][str(entry["name"])] = self._array(entry)
        num_edges = sum(map(len, pairs.values()))
        for name, count in counts.items():
            feature_rows = max(map(len, features[name].values()), default=0)
            check_node_count(self._place, count, num_edges + feature_rows)
        tasks = self._tasks(meta.get("tasks") or (), counts, pairs)

        spec: dict[str, Any] = {"nodes": {}, "edges": {}}
        for i, (name, count) in enumerate(counts.items()):
            entry = node_task(out, f"node-{i}", count, tasks[name]) if name in tasks else {}
            columns = self._features(f"node-{i}", features[name], 0)
            spec["nodes"][name] = entry | {"count": count, "features": columns}
        for i, (relation, edges) in enumerate(pairs.items()):
            entry = {}
            added = np.empty((0, 2), edges.dtype)
            if relation in tasks:
                num_dst = counts[relation[2]]
                entry, added = link_task(out, f"edge-{i}", edges, num_dst, tasks[relation])
            src = out.save(f"edge-{i}-src", edges[:, 0], added[:, 0])
            dst = out.save(f"edge-{i}-dst", edges[:, 1], added[:, 1])
            entry["features"] = self._features(f"edge-{i}", features[relation], len(added))
            spec["edges"][relation_name(relation, pairs)] = entry | ends(relation, src, dst)
        return spec

    def _relation(self, name: str | None, counts: Mapping[str, int]) -> Relation:
        if not name and len(counts) == 1:
            (node_type,) = counts
            return node_type, RELATION[1], node_type
        parts = str(name).split(":")
        if len(parts) != 3 or parts[0] not in counts or parts[2] not in counts:
            raise InputError(f"{self._place}: {name!r} is no SRC:NAME:DST between {list(counts)}.")
        return parts[0], parts[1], parts[2]

    def _key(self, name: str | None, edge: bool, counts: Any, pairs: Any) -> str | Relation | None:
        """Return the node type, or with `edge` the relation, that an entry's `type` names."""
        known = pairs if edge else counts
        key: str | Relation | None = name
        if edge and name:
            key = self._relation(name, counts)
        elif not name and len(known) == 1:
            (key,) = known
        check_choice(f"{self._place}: type", key, known)
        return key

    def _edges(self, entry: Mapping[str, Any], number: int) -> np.ndarray:
        if entry["format"] == "csv":
            return read_csv(self._path / entry["path"], np.int64, self._out, f"edges-{number}", 2)
        pairs = self._array(entry, check_width=False)
        if pairs.ndim != 2 or len(pairs) != 2 or pairs.dtype.kind not in "iu":
            raise InputError(
                f"{self._path / entry['path']} must hold integers of shape [2, edges]."
            )
        return pairs.T

    def _array(self, entry: Mapping[str, Any], check_width: bool = True) -> np.ndarray:
        path = self._path / entry["path"]
        check_choice(
            f"{self._place}: the format of {entry['path']}", entry["format"], ("numpy", "torch")
        )
        if entry["format"] == "numpy":
            return map_array(path, path, check_width)
        return to_numpy(read_pickle(path))

    def _features(self, prefix: str, arrays: dict[str, np.ndarray], added: int) -> dict[str, str]:
        """Save each feature, followed by `added` rows of zeros, and return their files by name.

        The only feature, or else the one with a usual name for the input, is renamed to "x".
        """
        if len(arrays) == 1:
            main: str | None = next(iter(arrays))
        else:
            main = next((name for name in _INPUTS if name in arrays), None)
        saved = {}
        for i, (name, array) in enumerate(arrays.items()):
            padding = np.zeros((added, *array.shape[1:]), array.dtype)
            key = "x" if name == main else name
            saved[key] = self._out.save(f"{prefix}-feature-{i}", array, padding)
        return saved

    def _tasks(self, tasks: Any, counts: Any, pairs: Any) -> dict[Any, SeedSets]:
        """Return, for each node type or relation, the sets of the first task on it."""
        found: dict[Any, SeedSets] = {}
        for task in tasks:
            own: dict[Any, SeedSets] = defaultdict(dict)
            for name, split in _SETS.items():
                for items in task.get(name) or ():
                    data = {each["name"]: self._array(each) for each in items["data"]}
                    seeds = next((data[key] for key in _SEEDS if key in data), None)
                    if seeds is None:
                        raise InputError(f"{self._place}: the {name} of a task has no `seeds`.")
                    are_pairs = seeds.shape[1:] == (2,)
                    key = self._key(items.get("type"), are_pairs, counts, pairs)
                    own[key][split] = (f"{self._place}: {name}", data | {"seeds": seeds})
            if own.keys() & found.keys():
                log.warning(
                    "%s: the task %r is not read: an earlier one has its target.",
                    self._place,
                    task.get("name"),
                )
            found = own | found
        return found
