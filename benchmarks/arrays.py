"""A built dataset, read into memory: peers get the same arrays with the same numbering."""

import json
from pathlib import Path
from typing import Any

import numpy as np

Relation = tuple[str, str, str]


def node_types(build: Path) -> list[str]:
    """The first has the seeds."""
    return [node["name"] for node in _schema(build)["nodes"]]


def relations(build: Path) -> list[Relation]:
    return [tuple(relation["name"]) for relation in _schema(build)["edges"]]


def load_csc(build: Path, relation: int = 0) -> tuple[np.ndarray, np.ndarray]:
    folder = build / f"edges/{relation}"
    return np.load(folder / "indptr.npy"), np.load(folder / "indices.npy")


def load_edge_index(build: Path, relation: int = 0) -> np.ndarray:
    """Sources over destinations, sorted by destination."""
    indptr, src = load_csc(build, relation)
    dst = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    return np.stack([src, dst])


def load_edge_times(build: Path, relation: int) -> np.ndarray:
    return np.load(build / f"edges/{relation}/time.npy")


def load_nodes(build: Path, name: str) -> np.ndarray:
    """The first node type's "label", "time" or "train"."""
    return np.load(build / f"nodes/0/{name}.npy")


def load_features(build: Path, node_type: int = 0) -> np.ndarray:
    return np.load(build / f"nodes/{node_type}/feature-0.npy")


def count_nodes(build: Path, node_type: int) -> int:
    return len(np.load(build / f"nodes/{node_type}/feature-0.npy", mmap_mode="r"))


def _schema(build: Path) -> dict[str, Any]:
    return json.loads((build / "manifest.json").read_text())["schema"]
