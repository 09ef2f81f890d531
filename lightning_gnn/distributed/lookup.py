"""Asking the machine that holds a row of a spread dataset."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_gnn.distributed.group import CooperativeGroup
from lightning_gnn.distributed.messages import swap_bytes
from lightning_gnn.errors import InputError


class Lookup:
    """`machines` has the machine of each rank."""

    def __init__(self, group: CooperativeGroup, machines: Sequence[int]) -> None:
        self._group, rank = group, group.world.rank
        by_machine = [np.flatnonzero(np.equal(machines, m)) for m in range(max(machines) + 1)]
        self._answerers = np.array([ranks[rank % len(ranks)] for ranks in by_machine])
        self._answerers[machines[rank]] = rank

    def ask(
        self,
        topic: int,
        machines: np.ndarray,
        questions: np.ndarray,
        answer: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Collective. A row for each row of `questions`, from `answer` on its machine."""
        ranks = self._answerers[machines]
        order = np.argsort(ranks.astype(np.uint16), kind="stable")
        outgoing = np.bincount(ranks, minlength=self._group.world.size).tolist()
        incoming, process_group = self._counts(topic, outgoing), self._group.group_for_thread()
        asked = swap_bytes(process_group, questions[order], outgoing, incoming)
        answers = swap_bytes(process_group, answer(asked), incoming, outgoing)
        placed = np.empty_like(answers)
        placed[order] = answers
        return placed

    def anyone(self, wants: bool) -> bool:
        """Collective. For a loop of questions, which all ranks must leave together."""
        return any(self._counts(0, [wants] * self._group.world.size))

    def _counts(self, topic: int, outgoing: Sequence[int]) -> list[int]:
        ones, header = [1] * len(outgoing), np.array([[topic, n] for n in outgoing], np.int64)
        theirs = swap_bytes(self._group.group_for_thread(), header, ones, ones)
        if (theirs[:, 0] != topic).any():
            raise InputError(
                "The ranks are reading different things from a spread dataset. Every rank must "
                "make the same calls on it, in the same order."
            )
        return theirs[:, 1].tolist()
