"""A sorted list of ids for each of some owners: an anchor's targets, or a small graph's nodes."""

from typing import NamedTuple

import numpy as np

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.cpu.pairs import destinations, expand


class CSR(NamedTuple):
    """Laid out as CSC, with the owners as destinations. Both arrays are int64."""

    indptr: np.ndarray
    indices: np.ndarray

    @classmethod
    def of(cls, owners: np.ndarray, ids: np.ndarray, num_owners: int) -> "CSR":
        """From (owner, id) pairs. A pair that is given twice counts once."""
        order = np.lexsort([ids, owners])
        owners, ids = owners[order], ids[order]
        new = np.ones(len(ids), bool)
        new[1:] = (np.diff(owners) != 0) | (np.diff(ids) != 0)
        indptr = np.searchsorted(owners[new], np.arange(num_owners + 1))
        return cls(indptr, ids[new].astype(np.int64))

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The owner and the id of every entry."""
        return destinations(self.indptr, np.arange(len(self.indices))), self.indices

    def take(self, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lists of `owners`, joined: each entry's position in `owners`, and its id."""
        owner, places = self.places(owners)
        return owner, self.indices[places]

    def places(self, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `take`, but with each entry's place in `indices` instead of its id."""
        firsts = self.indptr[owners]
        counts = self.indptr[owners + 1] - firsts
        return np.repeat(np.arange(len(owners)), counts), expand(firsts, counts)


def check_inside_graphs(place: str, of_src: np.ndarray, of_dst: np.ndarray) -> None:
    """Raise if an edge joins two small graphs. The arrays have the graphs of each edge's ends."""
    crossing = np.count_nonzero(of_src != of_dst)
    if crossing:
        raise InputError(
            f"{place}: {crossing:,} edge(s) join nodes of two different graphs. Ids must not "
            "repeat between graphs: if each graph numbers its nodes from 0, put the graph's id "
            "before each node's id, in both tables."
        )
