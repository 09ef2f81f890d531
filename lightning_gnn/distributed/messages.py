"""The all-to-all of host arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def swap_bytes(
    group: Any, rows: np.ndarray, outgoing: Sequence[int], incoming: Sequence[int]
) -> np.ndarray:
    """Collective. Rows of any dtype: `outgoing[r]` go to rank r, and `incoming[r]` come from it."""
    out = np.empty((sum(incoming), *rows.shape[1:]), rows.dtype)
    size = rows.itemsize * math.prod(rows.shape[1:])
    received, sent = (
        torch.from_numpy(np.require(each, requirements=["C", "W"]).reshape(-1).view(np.uint8))
        for each in (out, rows)
    )
    splits = ([int(count) * size for count in counts] for counts in (incoming, outgoing))
    group.alltoall_base(received, sent, *splits).wait()
    return out
