"""Where training stands: all that resuming needs, and the same on every rank."""

import warnings
from typing import Any

from lightning_gnn.errors import InputError


class Cursor:
    """The epoch, and how many of its batches were used (not prefetched).

    A Trainer counts those itself, so other passes, such as a callback's, cannot move the position.
    Without one, the latest pass advances `step`.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.step = 0
        self._order: dict[str, Any] = {}  # the settings that gave the steps their seeds
        self._announced = True  # whether `epoch` is that of the next pass
        self._last_set: int | None = None  # passes that follow without `set_epoch` count on from it
        self._resuming = False
        self._trainer_counts = False

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this before each epoch's first batch, a resumed epoch's included."""
        saved_in = self.epoch if self._last_set is None else self._last_set
        if self._resuming and epoch < saved_in:
            warnings.warn(
                f"The loader was restored to epoch {saved_in}, but is now set to epoch {epoch}. To "
                "resume, leave out `set_epoch`, and Fabric's `setup_dataloaders`, which calls it.",
                stacklevel=3,
            )
        self._last_set = epoch
        if epoch != saved_in or not self._resuming:
            self.epoch = epoch
            self.step = 0
            self._resuming = False
        self._announced = True
        self._trainer_counts = False

    def begin(
        self, order: dict[str, Any], num_steps: int, steps_done: int | None, cycles: bool
    ) -> "Cursor":
        """The position of a new pass, for it to advance.

        `steps_done` is a running fit's count, which spans several passes if that fit `cycles`.
        """
        self._trainer_counts = steps_done is not None
        if self._trainer_counts:
            position = Cursor()
            position.epoch = self.epoch
            if self._resuming and self.step == steps_done:
                position.step = self.step % num_steps if cycles else self.step
        else:
            finished = self._resuming and not self._announced and self.step >= num_steps
            if finished or not (self._announced or self._resuming):
                self.epoch += 1
                self.step = 0
            position = self
            self._resuming = False
        for name, value in order.items():
            if position.step and self._order[name] != value:
                raise InputError(
                    f"The checkpoint is {self.step} batches into epoch {self.epoch} with {name} "
                    f"{self._order[name]!r}, but this run has {value!r}, so seeds would repeat "
                    "or be lost. Restore that setting, or resume from the end of an epoch."
                )
        self._order = order
        self._announced = False
        return position

    def state_dict(self, steps_done: int | None) -> dict[str, Any]:
        step = steps_done if self._trainer_counts and steps_done is not None else self.step
        state = {"epoch": self.epoch, "step": step, "order": dict(self._order)}
        if self._last_set not in (None, self.epoch):
            state["last set epoch"] = self._last_set
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self.step = state["step"]
        self._order = state["order"]
        self._last_set = state.get("last set epoch")
        self._announced = False
        self._resuming = True
        self._trainer_counts = False

    def forget_resume(self) -> None:
        """A restored position must not outlive the run that it was restored for."""
        self._resuming = False
