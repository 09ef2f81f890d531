"""Where a task's splits come from: the user's ids, a fold, a rule, or the dataset."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_gnn.containers import plain
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import SPLITS
from lightning_gnn.graph.splits import NO_SPLIT, Fold, SplitRule, assign_splits
from lightning_gnn.graph.stores import Store, is_labelled, split_ids


class Splitting:
    """A task's options for its splits."""

    def __init__(self, given: Mapping[str, Any], split: Any, fold: Any) -> None:
        self.given = {name: plain(ids) for name, ids in given.items() if ids is not None}
        self.rule = None if split is None else SplitRule.parse("split", plain(split))
        self.fold = None if fold is None else Fold.parse(plain(fold))
        if sum([self.rule is not None, self.fold is not None, self.has_ids]) > 1:
            raise InputError(
                "Give only one of `split`, `fold`, and ids for `train`, `val` and `test`."
            )

    @property
    def has_ids(self) -> bool:
        return any(name in self.given for name in SPLITS)

    @property
    def named(self) -> list[Any]:
        """The targets that the ids are given for, where they are dicts."""
        return [key for ids in self.given.values() if isinstance(ids, Mapping) for key in ids]

    def ids(
        self, split: str, counts: Mapping[Any, int], resolve: Callable[[Any], Any]
    ) -> dict[Any, np.ndarray] | None:
        """The user's ids for each of the targets in `counts`; None if there are none."""
        given = self.given.get(split)
        if given is None:
            return None
        by_target = for_targets(split, given, list(counts), resolve)
        return {
            key: split_ids(f"The {split} seeds of {key!r}", by_target.get(key, []), count).numpy()
            for key, count in counts.items()
        }

    def rule_for(self, store: Store, default: SplitRule | None) -> SplitRule | Fold | None:
        """The rule to split by; None where the splits are the dataset's or the user's."""
        if self.rule or self.fold:
            return self.rule or self.fold
        return None if store.splits or self.has_ids else default


def for_targets(
    option: str, given: Any, targets: Sequence[Any], resolve: Callable[[Any], Any]
) -> dict[Any, Any]:
    """An option that is a dict by target, or one value where there is one target."""
    if not isinstance(given, Mapping):
        if len(targets) > 1:
            raise InputError(f"The task has the targets {targets}, so {option} must be a dict.")
        return {targets[0]: given}
    resolved = {resolve(key): value for key, value in given.items()}
    known = set(targets)
    for key in resolved:
        if key not in known:
            raise InputError(f"{option} has an entry for {key!r}, but the targets are {targets}.")
    return resolved


def split_items(
    place: str,
    rule: SplitRule | Fold,
    hashes: np.ndarray,
    store: Store,
    eligible: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Ids by split, of nodes or small graphs: those that are `eligible`, else the labelled."""
    label = store.whole(store.label) if eligible is None and store.label is not None else None
    if eligible is None:
        eligible = np.ones(len(hashes), bool) if label is None else is_labelled(label).numpy()
    if isinstance(rule, Fold):
        classes = None if label is None or label.is_floating_point() else label.numpy()[eligible]
        codes = np.full(len(hashes), NO_SPLIT, np.uint8)
        codes[eligible] = rule.stratified(hashes[eligible], classes)
    else:
        codes = assign_splits(place, rule, hashes, times_for(place, rule, store), eligible)
    return {name: np.flatnonzero(codes == code) for code, name in enumerate(SPLITS)}


def times_for(place: str, rule: SplitRule, store: Store) -> np.ndarray | None:
    if rule.by != "time":
        return None
    if store.time is None:
        raise InputError(f"split is by time, but {place} has no times. Set `time` in the spec.")
    return store.whole(store.time).numpy()


def rest_of(count: int, held_out: Sequence[np.ndarray]) -> np.ndarray:
    return np.setdiff1d(np.arange(count), np.concatenate(held_out))


def overlap(
    split: str, ids: np.ndarray, later: Sequence[np.ndarray], what: str, then: str
) -> np.ndarray:
    """Which of `ids` are in a later split too. It warns if any are."""
    both = np.isin(ids, np.concatenate([ids[:0], *later]))
    if both.any():
        count = np.count_nonzero(both)
        warnings.warn(f"{count:,} {split} {what} are in a later split too. {then}", stacklevel=2)
    return both


def stored_split(store: Store, split: str) -> np.ndarray:
    if split not in store.splits:
        return np.empty(0, np.int64)
    return store.read_range(store.splits[split])


def labelled_only(
    store: Store, split: str, ids: np.ndarray, what: str, original: Callable[[np.ndarray], Any]
) -> np.ndarray:
    if store.label is None or split == "predict":
        return ids
    labelled = is_labelled(store.take(store.label, ids)).numpy()
    if not labelled.all():
        warnings.warn(
            f"{np.count_nonzero(~labelled):,} {split} {what} have no label, for example "
            f"{original(ids[~labelled][:1]).tolist()[0]!r}. They are left out of the {split} "
            "seeds; `predict` covers them.",
            stacklevel=2,
        )
    return ids[labelled]
