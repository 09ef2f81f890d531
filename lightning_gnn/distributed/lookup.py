"""Querying the machine that holds a row of a spread dataset."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_gnn.distributed.group import CooperativeGroup
from lightning_gnn.distributed.messages import swap_bytes
from lightning_gnn.errors import InputError


class Lookup:
    """Collective queries between the ranks of a run. `machines` has the machine of each rank."""

    def __init__(self, group: CooperativeGroup, machines: Sequence[int]) -> None:
        self._group = group
        rank = group.world.rank
        by_machine = [np.flatnonzero(np.equal(machines, m)) for m in range(max(machines) + 1)]
        # For each machine, the rank on it that answers this rank's queries.
        self._peers = np.array([ranks[rank % len(ranks)] for ranks in by_machine])
        self._peers[machines[rank]] = rank

    def query(
        self,
        topic: int,
        machines: np.ndarray,
        queries: np.ndarray,
        answer: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Collective. A row for each row of `queries`, from `answer` on its machine."""
        ranks = self._peers[machines]
        order = np.argsort(ranks.astype(np.uint16), kind="stable")
        outgoing = np.bincount(ranks, minlength=self._group.world.size).tolist()
        incoming = self._counts(topic, outgoing)
        process_group = self._group.group_for_thread()
        received = swap_bytes(process_group, queries[order], outgoing, incoming)
        answers = swap_bytes(process_group, answer(received), incoming, outgoing)
        in_order = np.empty_like(answers)
        in_order[order] = answers
        return in_order

    def any_rank(self, flag: bool) -> bool:
        """Collective. Whether `flag` is true on any rank, so that all leave a loop together."""
        return any(self._counts(0, [flag] * self._group.world.size))

    def _counts(self, topic: int, outgoing: Sequence[int]) -> list[int]:
        ones = [1] * len(outgoing)
        header = np.array([[topic, count] for count in outgoing], np.int64)
        theirs = swap_bytes(self._group.group_for_thread(), header, ones, ones)
        if (theirs[:, 0] != topic).any():
            raise InputError(
                "The ranks are reading different things from a spread dataset. Every rank must "
                "make the same calls on it, in the same order."
            )
        return theirs[:, 1].tolist()
