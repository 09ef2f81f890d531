"""Finding the rows of an undirected table whose opposite is a row of the table too.

The build adds the opposite of every row. Where the table already lists it, with the same
attributes, the added edge is redundant. Rows are matched one to one, so parallel edges stay.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_gnn.builder.storage.sorter import Fields


@dataclass
class Tally:
    """What one machine has found among its edges."""

    redundant: int = 0  # added edges that the table lists already
    conflicts: int = 0  # pairs of nodes that it lists in both directions, with other attributes
    example: tuple[int, int] | None = None  # the two rows of one such pair


class OppositeMatcher:
    """Matches added edges with listed ones, in runs that are sorted by "key", "other" and "rank".

    A listed edge's rank is its row, and an added edge's is its row plus `num_rows`.
    """

    def __init__(self, attributes: Sequence[str], num_rows: int, part_rows: int) -> None:
        self._attributes = attributes
        self._num_rows = num_rows
        self._part_rows = part_rows
        self.tally = Tally()

    def count(self, run: Fields) -> Iterator[Fields]:
        """Add the run's findings to `tally`, and yield it unchanged."""
        for part in self._parts(run):
            self._match(part)
        yield run

    def remove(self, run: Fields) -> Iterator[Fields]:
        """Yield the run in parts, without its redundant edges."""
        for part in self._parts(run):
            redundant = self._match(part)
            yield {name: np.delete(values, redundant, axis=0) for name, values in part.items()}

    def _parts(self, run: Fields) -> Iterator[Fields]:
        """Cut a run between pairs of nodes, as a hub's run can be of any size."""
        keys, others = run["key"], run["other"]
        start = 0
        while start < len(keys):
            last = min(start + self._part_rows, len(keys)) - 1
            key_end = last + int(np.searchsorted(keys[last:], keys[last], "right"))
            stop = last + int(np.searchsorted(others[last:key_end], others[last], "right"))
            yield {name: values[start:stop] for name, values in run.items()}
            start = stop

    def _match(self, part: Fields) -> np.ndarray:
        """Return the positions of the redundant edges, and add the findings to `tally`."""
        keys, others = part["key"], part["other"]
        is_added = part["rank"] >= self._num_rows
        same_pair = (keys[1:] == keys[:-1]) & (others[1:] == others[:-1])
        # A pair's listed edges come before its added ones.
        if not (same_pair & is_added[1:] & ~is_added[:-1]).any():
            return np.empty(0, np.int64)

        starts_pair = np.concatenate([[True], ~same_pair])
        pairs = np.cumsum(starts_pair) - 1
        groups = self._groups(part, pairs, np.flatnonzero(starts_pair))
        listed, added = np.flatnonzero(~is_added), np.flatnonzero(is_added)
        is_redundant = _has_partner(groups[added], groups[listed])
        self.tally.redundant += int(np.count_nonzero(is_redundant))
        if self._attributes:
            lone_listed = listed[~_has_partner(groups[listed], groups[added])]
            self._count_conflicts(part, pairs, lone_listed, added[~is_redundant])
        return added[is_redundant]

    def _groups(self, part: Fields, pairs: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """Number the edges, so that those of one pair with the same attributes share a number."""
        if not self._attributes:
            return pairs
        values = np.concatenate([_row_bytes(part[name]) for name in self._attributes], axis=1)
        # Only the edges that differ from their pair's first need sorting.
        differs = (values != values[firsts[pairs]]).any(axis=1)
        rest = np.concatenate([_row_bytes(pairs)[differs], values[differs]], axis=1)
        _, numbers = np.unique(rest.view(f"V{rest.shape[1]}").ravel(), return_inverse=True)
        groups = pairs.copy()
        groups[differs] = len(firsts) + numbers
        return groups

    def _count_conflicts(
        self, part: Fields, pairs: np.ndarray, listed: np.ndarray, added: np.ndarray
    ) -> None:
        """Count the pairs that have both a `listed` and an `added` edge without a partner."""
        listed = listed[part["key"][listed] < part["other"][listed]]  # each pair comes up twice
        found, in_listed, in_added = np.intersect1d(
            pairs[listed], pairs[added], return_indices=True
        )
        self.tally.conflicts += len(found)
        if len(found) and self.tally.example is None:
            row = int(part["rank"][listed[in_listed[0]]])
            opposite_row = int(part["rank"][added[in_added[0]]]) - self._num_rows
            self.tally.example = (min(row, opposite_row), max(row, opposite_row))


def _has_partner(groups: np.ndarray, partner_groups: np.ndarray) -> np.ndarray:
    """Mark the first n edges of each group, where n is the group's number of partners."""
    sizes = np.bincount(groups)
    partners = np.bincount(partner_groups, minlength=len(sizes))
    order = np.argsort(groups, kind="stable")
    place_in_group = np.empty(len(groups), np.int64)
    place_in_group[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return place_in_group < partners[groups]


def _row_bytes(values: np.ndarray) -> np.ndarray:
    """View each row as bytes, by which a blank label equals a blank label."""
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
