"""GraphBolt's sets of seeds, as labels and splits."""

from typing import Any

import numpy as np

from lightning_gnn.builder.importers.tables import Arrays, parts_of, split_codes
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import SPLITS
from lightning_gnn.graph.splits import NO_SPLIT
from lightning_gnn.graph.stores import as_integers, check_range

Items = dict[str, tuple[str, dict[str, np.ndarray]]]  # by split: its place, and arrays by name


def node_task(out: Arrays, name: str, count: int, sets: Items) -> dict[str, Any]:
    codes = split_codes(count, {s: (place, data["seeds"]) for s, (place, data) in sets.items()})
    entry: dict[str, Any] = {"split": out.splits(f"{name}-split", codes)}
    labelled = [_checked(place, data) for place, data in sets.values() if "labels" in data]
    if labelled:
        first = labelled[0]["labels"]
        y = np.full((count, first[:1].size or 1), np.nan, np.float32)
        for data in labelled:
            y[data["seeds"].ravel()] = data["labels"].reshape(-1, y.shape[1])
        whole = bool((np.isnan(y) | (np.floor(y) == y)).all())
        entry["label"] = out.label(f"{name}-y", y, classes=first.dtype.kind != "f" or whole)
    return entry


def link_task(
    out: Arrays, name: str, edges: np.ndarray, num_dst: int, sets: Items
) -> tuple[dict[str, Any], np.ndarray]:
    """The relation's `split` and negatives, and the positives that must be added to its edges."""
    entry: dict[str, Any] = {}
    keys, codes = [], []
    for split, (place, data) in sets.items():
        seeds = as_integers(place, _checked(place, data)["seeds"]).astype(np.int64)
        check_range(place, seeds[:, 1], num_dst)
        true = data["labels"].ravel() > 0 if "labels" in data else np.ones(len(seeds), bool)
        keys.append(seeds[true, 0] * num_dst + seeds[true, 1])
        codes.append(np.full(len(keys[-1]), SPLITS.index(split), np.uint8))
        negatives, pooled = _negatives(seeds, true, data)
        if len(negatives) and split != "train":
            ends = {
                e: out.save(f"{name}-{split}-{e}", negatives[:, i])
                for i, e in enumerate(("src", "dst"))
            }
            entry[f"{split}_negatives"] = ends | {"pooled": pooled}
    # Reversed, so that a pair in two splits goes to the later one.
    pairs, firsts = np.unique(np.concatenate(keys)[::-1], return_index=True)
    of_pairs, seen, found = np.concatenate(codes)[::-1][firsts], np.zeros(len(pairs), bool), []
    for part in parts_of(edges):
        own = part[:, 0].astype(np.int64) * num_dst + part[:, 1]
        places = np.searchsorted(pairs, own)
        listed = places < len(pairs)
        listed[listed] = pairs[places[listed]] == own[listed]
        found.append(np.full(len(own), NO_SPLIT, np.uint8))
        found[-1][listed], seen[places[listed]] = of_pairs[places[listed]], True
    entry["split"] = out.splits(f"{name}-split", np.concatenate([*found, of_pairs[~seen]]))
    return entry, np.stack(np.divmod(pairs[~seen], max(num_dst, 1)), 1)


def _checked(place: str, data: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if (
        len(sizes := {name: len(array) for name, array in data.items()})
        and len(set(sizes.values())) > 1
    ):
        raise InputError(f"{place} has arrays of different lengths: {sizes}.")
    return data


def _negatives(
    seeds: np.ndarray, true: np.ndarray, data: dict[str, np.ndarray]
) -> tuple[np.ndarray, bool]:
    """They are one pool, unless each has the source of its positive."""
    if "negative_dsts" in data:
        dst = data["negative_dsts"].reshape(len(seeds), -1)
        own = np.broadcast_to(seeds[:, :1], dst.shape)
        src = data["negative_srcs"].reshape(dst.shape) if "negative_srcs" in data else own
        return np.stack([src.ravel(), dst.ravel()], 1), not np.array_equal(src, own)
    if "indexes" not in data:
        return seeds[~true], True
    groups = np.unique(data["indexes"].ravel(), return_inverse=True)[1]
    sources = np.full(len(seeds), -1)
    sources[groups[true]] = seeds[true, 0]
    return seeds[~true], not np.array_equal(sources[groups[~true]], seeds[~true, 0])
