"""The edges of all relations in one block, in the form that a layer takes them at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.features.column import Move
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.device import Device
from lightning_gnn.sampling.adjacency import Adjacency


@dataclass(frozen=True)
class Runs:
    """A run is one destination's edges in one relation. They are grouped by the sorted relations.

    Destinations are numbered through all types, in the schema's order.
    """

    bounds: np.ndarray  # of each relation's runs
    edge_bounds: np.ndarray  # of each relation's edges
    indptr: Tensor  # int32 [runs + 1]
    indices: Tensor  # int32 [edges], among the sources of the relation's source type
    degrees: Tensor  # int64 [runs], of all edges that might have been drawn
    row_bounds: Tensor  # int32 [destinations + 1], of each one's entries in `by_row`
    by_row: Tensor  # int32 [runs]
    triton: Device | None = None  # as in `Adjacency`
    carry: dict[str, Tensor] | None = None

    @classmethod
    def of(cls, adjacencies: Mapping[Relation, Adjacency], dst_counts: Mapping[str, int]) -> Runs:
        """From edges that were drawn by relation. On a GPU, this waits for the device."""
        relations = sorted(adjacencies)
        ordered = [adjacencies[relation] for relation in relations]
        first_rows = dict(zip(dst_counts, np.cumsum([0, *dst_counts.values()]).tolist()))
        counts = torch.cat([adjacency.counts() for adjacency in ordered])
        places = counts.nonzero()[:, 0]

        device = counts.device
        starts = torch.tensor([0, *(each.num_dst for each in ordered)], device=device).cumsum(0)
        bounds = torch.searchsorted(places, starts)
        shifts = torch.tensor([first_rows[r[2]] for r in relations], device=device) - starts[:-1]
        rows = places + shifts.repeat_interleave(bounds.diff(), output_size=len(places))
        sorted_rows, by_row = rows.sort(stable=True)
        every_row = torch.arange(sum(dst_counts.values()) + 1, device=device)
        return cls(
            bounds.cpu().numpy(),
            edge_bounds=np.cumsum([0, *(len(adjacency.indices) for adjacency in ordered)]),
            indptr=torch.cat([counts.new_zeros(1), counts[places]]).cumsum(0, dtype=torch.int32),
            indices=torch.cat([adjacency.indices for adjacency in ordered]),
            degrees=torch.cat([_degrees(adjacency) for adjacency in ordered])[places],
            row_bounds=torch.searchsorted(sorted_rows, every_row, out_int32=True),
            by_row=by_row.int(),
            triton=ordered[0].triton,
            carry=ordered[0].carry,
        )

    def moved(self, move: Move) -> Runs:
        return replace(
            self,
            indptr=move.send(self.indptr),
            indices=move.send(self.indices),
            degrees=move.send(self.degrees),
            row_bounds=move.send(self.row_bounds),
            by_row=move.send(self.by_row),
        )


def _degrees(adjacency: Adjacency) -> Tensor:
    assert adjacency.dst_degree is not None
    return adjacency.dst_degree.read()
