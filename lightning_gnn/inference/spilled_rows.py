"""The rows between two layers of `embed`, which are kept in files."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.builder.storage.scratch import Scratch, Spill
from lightning_gnn.features.column import Column


class SpilledRows:
    """One type's rows for this rank's `owned` ids, of `num_nodes`. Append them all, then finish."""

    def __init__(self, folder: Path, owned: np.ndarray, num_nodes: int, like: Tensor) -> None:
        self._spill = Spill(Scratch(folder, 0), np.uint8)
        self._owned = owned
        self._owns_all = len(owned) == num_nodes
        self._rows = like[:0].cpu().clone()
        self.row_bytes = math.prod(like.shape[1:]) * like.element_size()

    def append(self, rows: Tensor) -> None:
        if rows.numel():
            self._spill.append(rows.cpu().contiguous().view(-1).view(torch.uint8).numpy())

    def finish(self) -> None:
        if self._spill.count:
            values = torch.from_numpy(self._spill.read()).view(self._rows.dtype)
            self._rows = values.view(len(self._owned), *self._rows.shape[1:])

    def at(self, ids: Tensor) -> Column:
        places = ids.cpu()
        if not self._owns_all:
            places = torch.from_numpy(np.searchsorted(self._owned, places.numpy()))
        return Column(self._rows, places, device=ids.device)
