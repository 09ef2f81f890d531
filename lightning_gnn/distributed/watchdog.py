"""Ending every rank soon after one has failed.

A rank that waits in an NCCL kernel notices nothing until the group's timeout, half an hour later.
So a thread on each rank exchanges a heartbeat, over a gloo group of its own.
"""

import os
import sys
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

GRACE_SECONDS = 20.0
_BEAT_SECONDS = 1.0
_MESSAGE_BYTES = 2048
_RUNNING, _FINISHED, _FAILED = range(3)


class Watchdog:
    """When another rank fails, it calls `alarm`, and ends the process unless the run ends soon."""

    def __init__(self, group: dist.ProcessGroup, alarm: Callable[[str], None]) -> None:
        self._group = group
        self._alarm = alarm
        self._report = bytes([_RUNNING])
        self._left = threading.Event()
        self._failure: str | None = None  # of another rank
        self._thread = threading.Thread(
            target=self._run, name="lightning_gnn-watchdog", daemon=True
        )
        self._thread.start()

    def finish(self) -> str | None:
        """Wait until all ranks have finished. Returns the failure of any that did not."""
        return self._leave(bytes([_FINISHED]), None)

    def fail(self, error: BaseException) -> str | None:
        """Tell the others. Returns the failure of another rank, if that came first."""
        text = f"{type(error).__name__}: {error}".encode(errors="replace")
        return self._leave(bytes([_FAILED]) + text, 5 * _BEAT_SECONDS)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def _leave(self, report: bytes, timeout: float | None) -> str | None:
        self._report = report
        self._left.set()
        self._thread.join(timeout)
        return self._failure

    def _run(self) -> None:
        failure = self._failure = self._listen()
        if failure is None:
            return
        self._alarm(failure)
        if not self._left.wait(GRACE_SECONDS):
            print(f"{failure}\nEnding rank {self._group.rank()}.", file=sys.stderr, flush=True)
            os._exit(1)

    def _listen(self) -> str | None:
        while True:
            self._left.wait(_BEAT_SECONDS)
            padded = bytearray(self._report[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
            mine = torch.frombuffer(padded, dtype=torch.uint8)
            reports = [torch.empty_like(mine) for _ in range(self._group.size())]
            try:
                dist.all_gather(reports, mine, group=self._group)
            except RuntimeError:
                return "Another rank has died: it was killed, or it has shown its own error."
            states = [int(report[0]) for report in reports]
            if states[self._group.rank()] == _FAILED or set(states) == {_FINISHED}:
                return None
            if _FAILED in states:
                rank = states.index(_FAILED)
                text = reports[rank][1:].numpy().tobytes().rstrip(b"\0").decode(errors="replace")
                return f"Rank {rank} failed first, with {text}"
