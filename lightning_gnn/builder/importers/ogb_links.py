"""The held-out edges and negatives of the Open Graph Benchmark's link sets."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.builder.importers.raw import read_pickle
from lightning_gnn.builder.importers.tables import Arrays, parts_of, to_numpy
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import SPLITS, Relation
from lightning_gnn.graph.stores import as_integers

log = logging.getLogger(__name__)
SPLIT_NAMES = {"train": "train", "valid": "val", "test": "test"}
Held = dict[str, tuple[Path, dict[str, Any]]]


def by_split(path: Path, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{path} holds no dictionary of splits. Download it again.")
    return {own: given[name] for name, own in SPLIT_NAMES.items() if name in given}


def load_splits(folder: Path | None) -> Held | None:
    """None for a node set. The raw edges are the training edges, so `train.pt` is not read."""
    if not folder:
        return None
    if (path := folder / "split_dict.pt").is_file():
        found = {k: (path, v) for k, v in by_split(path, read_pickle(path)).items() if k != "train"}
        pairs = {"edge", "source_node", "head"}
        return (
            found
            if any(isinstance(v, dict) and pairs & set(v) for _, v in found.values())
            else None
        )
    paths = {"val": folder / "valid.pt", "test": folder / "test.pt"}
    if not any(path.is_file() for path in paths.values()):
        return None
    return {split: (path, read_pickle(path)) for split, path in paths.items()}


def add_held_out(
    out: Arrays,
    number: int,
    relation: Relation,
    relations: list[Relation],
    table: dict[str, list[np.ndarray]],
    held: Held,
) -> dict[str, Any]:
    """Append them to the relation's columns. Returns its `split` and its tables of negatives."""
    entry: dict[str, Any] = {}
    codes = [np.zeros(len(table["src"][0]), np.uint8)]
    for split, (path, given) in held.items():
        try:
            src, dst, negatives = _pairs(path, given, relation, relations)
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"{path} is damaged at the entry {error}. Download it again."
            ) from None
        table["src"].append(src)
        table["dst"].append(dst)
        codes.append(np.full(len(src), SPLITS.index(split), np.uint8))
        for key, name in (("x", "feat"), ("weight", "weight"), ("time", "year")):
            if key in table:
                blank = np.zeros((len(src), *table[key][0].shape[1:]), table[key][0].dtype)
                values = to_numpy(given[name]) if name in given else blank
                table[key].append(
                    values.reshape(blank.shape) if values.size == blank.size else values
                )
        if negatives is not None:
            name, pooled = f"edge-{number}-{split}-negatives", "edge_neg" in given
            sources = negatives[:, :1] if pooled else np.broadcast_to(src[:, None], negatives.shape)
            targets = negatives[:, 1:] if pooled else negatives
            entry[f"{split}_negatives"] = {
                "src": out.stream(f"{name}-src", (part.ravel() for part in parts_of(sources))),
                "dst": out.stream(f"{name}-dst", (part.ravel() for part in parts_of(targets))),
                "pooled": pooled,
            }
    return entry | {"split": out.splits(f"edge-{number}-split", np.concatenate(codes))}


def _pairs(
    path: Path, given: dict[str, Any], relation: Relation, relations: list[Relation]
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    def ids(name: str) -> np.ndarray:
        return as_integers(f"{path}: {name}", given[name])

    if "edge" in given:
        src, dst = ids("edge").T
        return src, dst, ids("edge_neg").reshape(-1, 2) if "edge_neg" in given else None
    if "source_node" in given:
        src, negatives = ids("source_node"), "target_node_neg"
        return (
            src,
            ids("target_node"),
            ids(negatives).reshape(len(src), -1) if negatives in given else None,
        )
    if relation == relations[0]:
        log.warning("%s: a knowledge graph's negatives are not read; random ones stand in.", path)
    mine = ids("relation") == relations.index(relation) if len(relations) > 1 else slice(None)
    return ids("head")[mine], ids("tail")[mine], None
