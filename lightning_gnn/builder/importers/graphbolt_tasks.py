"""GraphBolt's sets of seeds, as labels and splits."""

from typing import Any

import numpy as np

from lightning_gnn.builder.importers.tables import ArrayWriter, parts_of, split_codes
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import SPLITS
from lightning_gnn.graph.splits import NO_SPLIT
from lightning_gnn.graph.stores import as_integers, check_range

SeedSets = dict[str, tuple[str, dict[str, np.ndarray]]]  # by split: its place, and arrays by name


def node_task(out: ArrayWriter, name: str, count: int, sets: SeedSets) -> dict[str, Any]:
    """Write a node type's split and labels, and return their entries in the spec."""
    seeds = {split: (place, data["seeds"]) for split, (place, data) in sets.items()}
    entry: dict[str, Any] = {"split": out.splits(f"{name}-split", split_codes(count, seeds))}
    labelled = []
    for place, data in sets.values():
        if "labels" in data:
            _check_lengths(place, data)
            labelled.append(data)
    if labelled:
        first = labelled[0]["labels"]
        width = max(first[:1].size, 1)
        y = np.full((count, width), np.nan, np.float32)
        for data in labelled:
            y[data["seeds"].ravel()] = data["labels"].reshape(-1, width)
        whole = bool((np.isnan(y) | (np.floor(y) == y)).all())
        entry["label"] = out.label(f"{name}-y", y, classes=first.dtype.kind != "f" or whole)
    return entry


def link_task(
    out: ArrayWriter, name: str, edges: np.ndarray, num_dst: int, sets: SeedSets
) -> tuple[dict[str, Any], np.ndarray]:
    """Write a relation's split and negatives.

    Returns their entries in the spec, and the positive pairs that must be added to `edges`.
    """
    entry: dict[str, Any] = {}
    keys = []  # of the positive pairs, as src * num_dst + dst
    codes = []
    for split, (place, data) in sets.items():
        _check_lengths(place, data)
        seeds = as_integers(place, data["seeds"]).astype(np.int64)
        check_range(place, seeds[:, 1], num_dst)
        positive = data["labels"].ravel() > 0 if "labels" in data else np.ones(len(seeds), bool)
        keys.append(seeds[positive, 0] * num_dst + seeds[positive, 1])
        codes.append(np.full(len(keys[-1]), SPLITS.index(split), np.uint8))
        negatives, pooled = _negatives(seeds, positive, data)
        if len(negatives) and split != "train":
            entry[f"{split}_negatives"] = {
                "src": out.save(f"{name}-{split}-src", negatives[:, 0]),
                "dst": out.save(f"{name}-{split}-dst", negatives[:, 1]),
                "pooled": pooled,
            }

    # Reversed, so that a pair in two splits goes to the later one.
    pair_keys, firsts = np.unique(np.concatenate(keys)[::-1], return_index=True)
    pair_codes = np.concatenate(codes)[::-1][firsts]
    is_edge = np.zeros(len(pair_keys), bool)
    edge_codes = []
    for part in parts_of(edges):
        part_keys = part[:, 0].astype(np.int64) * num_dst + part[:, 1]
        positions = np.searchsorted(pair_keys, part_keys)
        listed = positions < len(pair_keys)
        listed[listed] = pair_keys[positions[listed]] == part_keys[listed]
        part_codes = np.full(len(part), NO_SPLIT, np.uint8)
        part_codes[listed] = pair_codes[positions[listed]]
        edge_codes.append(part_codes)
        is_edge[positions[listed]] = True
    all_codes = np.concatenate([*edge_codes, pair_codes[~is_edge]])
    entry["split"] = out.splits(f"{name}-split", all_codes)
    src, dst = np.divmod(pair_keys[~is_edge], max(num_dst, 1))
    return entry, np.stack([src, dst], 1)


def _check_lengths(place: str, data: dict[str, np.ndarray]) -> None:
    sizes = {name: len(array) for name, array in data.items()}
    if len(set(sizes.values())) > 1:
        raise InputError(f"{place} has arrays of different lengths: {sizes}.")


def _negatives(
    seeds: np.ndarray, positive: np.ndarray, data: dict[str, np.ndarray]
) -> tuple[np.ndarray, bool]:
    """Return the negative pairs, and whether they form one pool.

    They do unless each has the same source as its positive pair.
    """
    if "negative_dsts" in data:
        dst = data["negative_dsts"].reshape(len(seeds), -1)
        seed_src = np.broadcast_to(seeds[:, :1], dst.shape)
        src = data["negative_srcs"].reshape(dst.shape) if "negative_srcs" in data else seed_src
        return np.stack([src.ravel(), dst.ravel()], 1), not np.array_equal(src, seed_src)
    negatives = seeds[~positive]
    if "indexes" not in data:
        return negatives, True
    _, groups = np.unique(data["indexes"].ravel(), return_inverse=True)
    group_src = np.full(len(seeds), -1)
    group_src[groups[positive]] = seeds[positive, 0]
    return negatives, not np.array_equal(group_src[groups[~positive]], negatives[:, 0])
