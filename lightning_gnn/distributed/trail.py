"""The collectives that a rank's training thread has entered, by which a stray rank is found."""

import threading
from collections import deque
from collections.abc import Hashable
from enum import IntEnum

STRAYED = (
    "The ranks are at different exchanges. Every rank must call `block.inputs` for each block and "
    "then `batch.outputs`, in the same order, with rows of the same types, dtypes and shapes, on "
    "empty batches too."
)
_REMEMBERED = 4096  # far more collectives than a rank can be ahead of another


class Collective(IntEnum):
    AGREEMENT = 0
    ROWS = 1
    ROW_GRADIENTS = 2
    WEIGHT_GRADIENTS = 3
    # No messages, but with these a rank that has left some out is astray, and not merely behind.
    END_OF_STEP = 4
    END_OF_RUN = 5


class Trail:
    """The training thread adds to it, and the watchdog compares it with the other ranks'."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._marks = deque([(0, 0)], _REMEMBERED)

    def add(self, collective: Collective, tag: int = 0) -> None:
        with self._lock:
            count, checksum = self._marks[-1]
            # Unlike that of text, the hash of integers is the same in every process.
            self._marks.append((count + 1, hash((checksum, int(collective), tag))))

    @property
    def mark(self) -> tuple[int, int]:
        """The number of collectives so far, and their checksum."""
        with self._lock:
            return self._marks[-1]

    def contradicts(self, count: int, checksum: int) -> bool:
        """Whether another rank's `mark` is off this trail. One further on is for it to judge."""
        with self._lock:
            own = dict(self._marks)
        return own.get(count, checksum) != checksum


class Settled:
    """What the ranks have agreed on at each place of a step, so that they need not ask again.

    A place includes the one before it. So a rank that leaves out an exchange finds nothing settled,
    and asks, where it would otherwise send rows that the others take for something else.
    """

    def __init__(self) -> None:
        self._forms: dict[Hashable, object] = {}
        self._place: tuple[Hashable, Hashable] = (None, None)
        self._has_moved = False  # in this step
        self._trainable: object = None

    def begin_step(self, trainable: object) -> None:
        """Forget everything after a step without an exchange, or if other weights now learn."""
        if not self._has_moved or trainable != self._trainable:
            self._forms.clear()
        self._has_moved = False
        self._trainable = trainable

    def arrive(self, site: Hashable) -> object:
        """Move on to `site`. Returns what is settled there, or None."""
        self._place = (self._place[1], site)
        self._has_moved = True
        return self._forms.get(self._place)

    def settle(self, form: object) -> None:
        """For the place of the last `arrive`. With None, the ranks will ask again."""
        self._forms[self._place] = form
