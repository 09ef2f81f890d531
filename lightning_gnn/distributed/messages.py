"""The all-to-all of host arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_gnn.private_apis import group_all_to_all


def swap_bytes(
    group: Any, rows: np.ndarray, outgoing: Sequence[int], incoming: Sequence[int]
) -> np.ndarray:
    """Collective. Rows of any dtype: `outgoing[r]` go to rank r, and `incoming[r]` come from it."""
    out = np.empty((sum(incoming), *rows.shape[1:]), rows.dtype)
    row_bytes = rows.itemsize * math.prod(rows.shape[1:])
    incoming_bytes = [int(count) * row_bytes for count in incoming]
    outgoing_bytes = [int(count) * row_bytes for count in outgoing]
    group_all_to_all(group, _as_bytes(out), _as_bytes(rows), incoming_bytes, outgoing_bytes)
    return out


def _as_bytes(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))
