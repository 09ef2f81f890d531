"""Splits by rule, for the builder and for tasks alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_gnn.errors import InputError, check_choice, check_keys
from lightning_gnn.graph.schema import SPLITS
from lightning_gnn.kernels.cpu.rng import GOLDEN, mix_all

NO_SPLIT = len(SPLITS)


@dataclass(frozen=True)
class SplitRule:
    """Fractions (floats) or counts (integers) to hold out."""

    val: float | int
    test: float | int
    by: str = "hash"

    @classmethod
    def parse(cls, place: str, plain: Any) -> "SplitRule":
        check_keys(place, plain, ("val", "test", "by"))
        rule = cls(
            _plain(plain.get("val", 0)), _plain(plain.get("test", 0)), plain.get("by", "hash")
        )
        check_choice(f"{place}.by", rule.by, ("hash", "time"))
        sizes = (rule.val, rule.test)
        valid = all(type(size) in (int, float) and size >= 0 for size in sizes)
        if not valid or sum(size for size in sizes if isinstance(size, float)) >= 1:
            raise InputError(
                f"{place}: val={rule.val!r}, test={rule.test!r}. Give counts, or fractions that "
                "add up to less than 1."
            )
        return rule

    @property
    def is_local(self) -> bool:
        """Whether a row's split follows from its own hash alone."""
        has_counts = any(isinstance(n, int) and n != 0 for n in (self.val, self.test))
        return self.by == "hash" and not has_counts

    def by_hash(self, hashes: np.ndarray) -> np.ndarray:
        """Each row's position in SPLITS, for a rule that `is_local`."""
        keys = _keys(hashes)
        cuts = (
            min(int(share * 2.0**64), 2**64 - 1)
            for share in (1 - self.test - self.val, 1 - self.test)
        )
        return cut(keys, np.array(list(cuts), np.uint64))

    def keys(self, hashes: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """What any other rule sorts rows by, as uint64."""
        if self.by == "time" and times is not None:
            return times.view(np.uint64) ^ np.uint64(1 << 63)
        return _keys(hashes)

    def last_places(self, place: str, count: int) -> list[int]:
        """Among `count` sorted rows, the places of the last training and validation rows."""
        val, test = (n if isinstance(n, int) else round(n * count) for n in (self.val, self.test))
        if val + test >= count:
            raise InputError(
                f"{place}.split holds out {val:,} + {test:,} of {count:,} rows, which "
                "leaves an empty training split. Hold out fewer."
            )
        return [count - 1 - test - val, count - 1 - test]


@dataclass(frozen=True)
class Fold:
    """Of `count` folds, `number` is the test split, and the next one the validation split."""

    number: int
    count: int
    is_local = True

    @classmethod
    def parse(cls, plain: Any) -> "Fold":
        pair = isinstance(plain, list | tuple) and [type(_plain(n)) for n in plain] == [int, int]
        if not pair or plain[1] < 3 or not 0 <= plain[0] < plain[1]:
            raise InputError(
                f"fold must be [i, k] with k of at least 3 and i from 0 to k - 1, not {plain!r}."
            )
        return cls(*map(int, plain))

    def codes(self, folds: np.ndarray) -> np.ndarray:
        """Each row's position in SPLITS, from its fold."""
        codes = np.zeros(self.count, np.uint8)
        codes[(self.number + 1) % self.count] = SPLITS.index("val")
        codes[self.number] = SPLITS.index("test")
        return codes[folds]

    def by_hash(self, hashes: np.ndarray) -> np.ndarray:
        """Rows with equal hashes stay together, so sizes are approximate."""
        return self.codes(_keys(hashes) % np.uint64(self.count))

    def stratified(self, hashes: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        """Like `by_hash`, but the folds are of equal size, each with its share of every class."""
        folds = np.empty(len(hashes), np.int64)
        order = np.lexsort([_keys(hashes)] if classes is None else [_keys(hashes), classes])
        folds[order] = np.arange(len(hashes)) % self.count
        return self.codes(folds)


def assign_splits(
    place: str, rule: SplitRule, hashes: np.ndarray, times: np.ndarray | None, eligible: np.ndarray
) -> np.ndarray:
    """Each row's position in SPLITS, or NO_SPLIT where it is not `eligible`.

    A fraction by hash is a threshold, so a row keeps its split as the table grows. Counts, and
    fractions by time, cut the sorted rows. Rows with equal keys always stay together.
    """
    if rule.is_local:
        codes = rule.by_hash(hashes)
    else:
        keys = rule.keys(hashes, times)
        ordered = np.sort(keys[eligible])
        codes = cut(keys, ordered[rule.last_places(place, len(ordered))])
    return np.where(eligible, codes, np.uint8(NO_SPLIT))


def cut(keys: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """Positions in SPLITS, from the last keys of training and of validation."""
    return (keys > lasts[0]).view(np.uint8) + (keys > lasts[1])


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _keys(hashes: np.ndarray) -> np.ndarray:
    return mix_all(hashes + GOLDEN)  # mixed again, so that splits are independent of partitions
