"""GraphBolt's on-disk datasets, in their raw form."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers.graphbolt_tasks import Items, link_task, node_task
from lightning_gnn.builder.importers.raw import read_csv, read_pickle
from lightning_gnn.builder.importers.tables import (
    NODE,
    RELATION,
    Arrays,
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


def files(path: Path) -> list[Path]:
    def named(value: Any) -> Iterator[Path]:
        if isinstance(value, Mapping) and isinstance(value.get("path"), str):
            yield path / value["path"]
        inside = value.values() if isinstance(value, Mapping) else value
        for each in inside if isinstance(value, Mapping | list) else ():
            yield from named(each)

    found = named(read_yaml(str(path / METADATA)))
    return [path / METADATA, *(each for each in found if each.is_file())]


def convert(path: Path, folder: Path) -> dict[str, Any]:
    try:
        return _Dataset(path, Arrays(folder)).spec(read_yaml(str(path / METADATA)))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path / METADATA} is no GraphBolt dataset, or is damaged at the entry {error}."
        ) from None


class _Dataset:
    def __init__(self, path: Path, out: Arrays) -> None:
        self._path, self._out, self._place = path, out, str(path / METADATA)

    def spec(self, meta: Mapping[str, Any]) -> dict[str, Any]:
        if "graph" not in meta and "graph_topology" in meta:
            raise InputError(
                f"{self._path} is preprocessed, which needs DGL. Name the folder above."
            )
        graph, out = meta["graph"], self._out
        counts = {
            n.get("type") or NODE: check_int(f"{self._place}: num", n["num"], 0)
            for n in graph["nodes"]
        }
        pairs = {
            self._relation(e.get("type"), counts): self._edges(e, i)
            for i, e in enumerate(graph["edges"])
        }
        features: dict[Any, dict[str, np.ndarray]] = defaultdict(dict)
        for entry in [*(meta.get("feature_data") or ()), *(graph.get("feature_data") or ())]:
            if entry["domain"] == "graph":
                log.warning("%s: the graph's feature %r is not read.", self._place, entry["name"])
                continue
            key = self._key(entry.get("type"), entry["domain"] == "edge", counts, pairs)
            features[key][str(entry["name"])] = self._array(entry)
        tasks = self._tasks(meta.get("tasks") or (), counts, pairs)

        spec: dict[str, Any] = {"nodes": {}, "edges": {}}
        for i, (name, count) in enumerate(counts.items()):
            entry = node_task(out, f"node-{i}", count, tasks[name]) if name in tasks else {}
            columns = self._features(f"node-{i}", features[name], 0)
            spec["nodes"][name] = entry | {"count": count, "features": columns}
        for i, (relation, edges) in enumerate(pairs.items()):
            entry, more = {}, np.empty((0, 2), edges.dtype)
            if relation in tasks:
                entry, more = link_task(
                    out, f"edge-{i}", edges, counts[relation[2]], tasks[relation]
                )
            src, dst = (
                out.save(f"edge-{i}-{end}", edges[:, j], more[:, j])
                for j, end in enumerate(("src", "dst"))
            )
            entry["features"] = self._features(f"edge-{i}", features[relation], len(more))
            spec["edges"][relation_name(relation, pairs)] = entry | ends(relation, src, dst)
        return spec

    def _relation(self, name: str | None, counts: Mapping[str, int]) -> Relation:
        if not name and len(counts) == 1:
            return next(iter(counts)), RELATION[1], next(iter(counts))
        if len(parts := str(name).split(":")) != 3 or not {parts[0], parts[2]} <= set(counts):
            raise InputError(f"{self._place}: {name!r} is no SRC:NAME:DST between {list(counts)}.")
        return parts[0], parts[1], parts[2]

    def _key(self, name: str | None, edge: bool, counts: Any, pairs: Any) -> Any:
        known = pairs if edge else counts
        key = next(iter(known)) if not name and len(known) == 1 else name
        key = self._relation(name, counts) if edge and name else key
        check_choice(f"{self._place}: type", key, known)
        return key

    def _edges(self, entry: Mapping[str, Any], number: int) -> np.ndarray:
        if entry["format"] == "csv":
            return read_csv(self._path / entry["path"], np.int64, self._out, f"edges-{number}", 2)
        if (
            (pairs := self._array(entry, False)).ndim != 2
            or len(pairs) != 2
            or pairs.dtype.kind not in "iu"
        ):
            raise InputError(
                f"{self._path / entry['path']} must hold integers of shape [2, edges]."
            )
        return pairs.T

    def _array(self, entry: Mapping[str, Any], rows: bool = True) -> np.ndarray:
        path = self._path / entry["path"]
        check_choice(
            f"{self._place}: the format of {entry['path']}", entry["format"], ("numpy", "torch")
        )
        return (
            map_array(path, path, rows)
            if entry["format"] == "numpy"
            else to_numpy(read_pickle(path))
        )

    def _features(self, prefix: str, arrays: dict[str, np.ndarray], added: int) -> dict[str, str]:
        """The usual name, or the only one, becomes "x". `added` rows of zeros follow each."""
        main = next((name for name in _INPUTS if name in arrays), None)
        main = next(iter(arrays)) if len(arrays) == 1 else main
        return {
            "x" if name == main else name: self._out.save(
                f"{prefix}-feature-{i}", array, np.zeros((added, *array.shape[1:]), array.dtype)
            )
            for i, (name, array) in enumerate(arrays.items())
        }

    def _tasks(self, tasks: Any, counts: Any, pairs: Any) -> dict[Any, Items]:
        """By node type or relation, the sets of the first task on it."""
        found: dict[Any, Items] = {}
        for task in tasks:
            own: dict[Any, Items] = defaultdict(dict)
            for name, split in _SETS.items():
                for items in task.get(name) or ():
                    data = {each["name"]: self._array(each) for each in items["data"]}
                    seeds = next(
                        (data[k] for k in ("seeds", "seed_nodes", "node_pairs") if k in data), None
                    )
                    if seeds is None:
                        raise InputError(f"{self._place}: the {name} of a task has no `seeds`.")
                    key = self._key(items.get("type"), seeds.shape[1:] == (2,), counts, pairs)
                    own[key][split] = (f"{self._place}: {name}", data | {"seeds": seeds})
            if own.keys() & found.keys():
                log.warning(
                    "%s: the task %r is not read: an earlier one has its target.",
                    self._place,
                    task.get("name"),
                )
            found = own | found
        return found
