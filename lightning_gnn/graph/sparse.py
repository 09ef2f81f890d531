"""The entries of a sparse matrix, whichever library made it: torch, torch_sparse or SciPy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.private_apis import uncoalesced_entries


class Entries(NamedTuple):
    """A matrix's entries in their stored order, which is that of PyG's `edge_attr` beside it.

    An entry that is stored twice stays two entries.
    """

    rows: Tensor
    columns: Tensor
    values: Tensor  # [entries], or [entries, ...] if each is a vector
    shape: tuple[int, int]

    def transposed(self) -> Entries:
        return Entries(self.columns, self.rows, self.values, (self.shape[1], self.shape[0]))

    @property
    def edge_index(self) -> Tensor:
        """An edge from i to j for each entry (i, j)."""
        return torch.stack([self.rows, self.columns])

    @property
    def has_values(self) -> bool:
        """Whether the values say more than that there is an entry."""
        return self.values.dim() > 1 or bool((self.values != 1).any())

    def dense_parts(self, part_rows: int) -> Iterator[Tensor]:
        """Yield the dense matrix, `part_rows` rows at a time. There is at least one part."""
        num_rows, num_columns = self.shape
        rows, order = self.rows.sort(stable=True)
        for start in range(0, max(num_rows, 1), part_rows):
            stop = min(start + part_rows, num_rows)
            first, last = torch.searchsorted(rows, torch.tensor([start, stop])).tolist()
            chosen = order[first:last]
            part = self.values.new_zeros(stop - start, num_columns, *self.values.shape[1:])
            places = (rows[first:last] - start, self.columns[chosen])
            yield part.index_put_(places, self.values[chosen], accumulate=True)


def is_sparse_matrix(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout != torch.strided and value.sparse_dim() == 2
    return hasattr(value, "sparse_sizes") or (hasattr(value, "tocoo") and len(value.shape) == 2)


def entries_of(place: str, matrix: Any) -> Entries:
    """Return the stored entries of a sparse matrix, or the nonzero ones of a dense matrix."""
    if hasattr(matrix, "sparse_sizes"):  # torch_sparse's SparseTensor
        rows, columns, values = matrix.coo()
        if values is None:
            values = torch.ones(len(rows))
        shape = matrix.sparse_sizes()
    elif hasattr(matrix, "tocoo"):
        coo = matrix.tocoo()
        rows, columns, values = map(torch.tensor, (coo.row, coo.col, coo.data))
        shape = coo.shape
    else:
        tensor = torch.as_tensor(matrix).detach()
        rows, columns, values = _tensor_entries(place, tensor)
        shape = tensor.shape
    return Entries(
        rows.cpu().long(), columns.cpu().long(), values.detach().cpu(), (shape[0], shape[1])
    )


def _tensor_entries(place: str, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    is_dense = matrix.layout == torch.strided
    is_matrix = matrix.dim() >= 2 if is_dense else matrix.sparse_dim() == 2
    is_batch = not is_dense and matrix.dim() != matrix.sparse_dim() + matrix.dense_dim()
    if not is_matrix or is_batch:
        raise InputError(f"{place} must be one matrix, but has the shape {tuple(matrix.shape)}.")
    if matrix.layout == torch.sparse_csr:
        rows = torch.repeat_interleave(matrix.crow_indices().diff())
        return rows, matrix.col_indices(), matrix.values()
    if matrix.layout == torch.sparse_csc:
        columns = torch.repeat_interleave(matrix.ccol_indices().diff())
        return matrix.row_indices(), columns, matrix.values()
    if matrix.layout == torch.sparse_coo:
        # Not coalesced first, which would reorder the entries and merge parallel edges.
        return uncoalesced_entries(matrix)
    # Dense, or in blocks that are padded with zeros.
    coo = matrix.to_sparse(2) if is_dense else matrix.to_sparse_coo().coalesce()
    values = coo.values()
    nonzero = (values != 0).flatten(1).any(1) if values.dim() > 1 else values != 0
    rows, columns = coo.indices()[:, nonzero]
    return rows, columns, values[nonzero]
