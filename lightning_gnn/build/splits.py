"""Splits by rule."""

import numpy as np

from lightning_gnn.build.encoders import NO_SPLIT
from lightning_gnn.build.spec import SplitRule
from lightning_gnn.errors import InputError
from lightning_gnn.kernels.cpu.draws import GOLDEN, mix


def pair_hashes(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """A hash of each edge from those of its ends, equal for both of its directions."""
    return mix(src + dst)


def assign_splits(
    place: str, rule: SplitRule, hashes: np.ndarray, times: np.ndarray | None, eligible: np.ndarray
) -> np.ndarray:
    """Each row's position in SPLITS, or NO_SPLIT where it is not `eligible`.

    A fraction by hash is a threshold, so a row keeps its split as the table grows. Counts, and
    fractions by time, cut the sorted rows. Rows with equal keys always stay together.
    """
    # Mixed again, so that splits are independent of partitions.
    keys = times if rule.by == "time" and times is not None else mix(hashes + GOLDEN)
    keys = keys[eligible]
    if rule.by == "hash" and not any(isinstance(n, int) and n for n in (rule.val, rule.test)):
        shares = keys / 2.0**64
        chosen = (shares > 1 - rule.test - rule.val).astype(np.uint8) + (shares > 1 - rule.test)
    else:
        val, test = (
            n if isinstance(n, int) else round(n * len(keys)) for n in (rule.val, rule.test)
        )
        if val + test >= len(keys):
            raise InputError(
                f"{place}.split holds out {val:,} + {test:,} of {len(keys):,} rows, which leaves "
                "an empty training split. Hold out fewer."
            )
        ordered = np.sort(keys)
        chosen = (keys > ordered[-1 - test - val]).astype(np.uint8) + (keys > ordered[-1 - test])
    codes = np.full(len(eligible), NO_SPLIT, np.uint8)
    codes[eligible] = chosen
    return codes
