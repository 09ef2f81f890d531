"""Ending every rank soon after one has failed or strayed.

A rank that waits in an NCCL kernel notices nothing until the group's timeout, half an hour later.
So a thread on each rank exchanges a heartbeat, over a gloo group of its own.
"""

import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_gnn.distributed.trail import STRAYED, Trail

GRACE_SECONDS = 20.0
_BEAT_SECONDS = 1.0
_BEAT = struct.Struct("qqB2048s")
_RUNNING, _FINISHED, _FAILED = range(3)


class _Beat(NamedTuple):
    collectives: int  # with the checksum, the mark of the rank's trail
    checksum: int
    state: int
    error: bytes


@contextmanager
def deadline(failure: str, rank: int) -> Iterator[None]:
    """End the process, and show `failure`, if the body takes too long."""

    def end() -> None:
        print(f"{failure}\nEnding rank {rank}.", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(GRACE_SECONDS, end)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


class Watchdog:
    """When a rank fails or strays, it calls `alarm`, and ends the process unless the run ends."""

    def __init__(
        self, group: dist.ProcessGroup, trail: Trail, alarm: Callable[[str], None]
    ) -> None:
        self._group = group
        self._trail = trail
        self._alarm = alarm
        self._report = (_RUNNING, b"")
        self._left = threading.Event()
        self._failure: str | None = None  # that this rank did not raise itself
        self._thread = threading.Thread(
            target=self._run, name="lightning_gnn-watchdog", daemon=True
        )
        self._thread.start()

    def finish(self) -> str | None:
        """Wait until all ranks have finished. Returns the failure of any that did not."""
        return self._leave((_FINISHED, b""), None)

    def fail(self, error: BaseException) -> str | None:
        """Tell the others. Returns the failure of another rank, if that came first."""
        text = f"{type(error).__name__}: {error}".encode(errors="replace")
        return self._leave((_FAILED, text), 5 * _BEAT_SECONDS)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def _leave(self, report: tuple[int, bytes], timeout: float | None) -> str | None:
        self._report = report
        self._left.set()
        self._thread.join(timeout)
        return self._failure

    def _run(self) -> None:
        failure = self._failure = self._listen()
        if failure is None:
            return
        self._alarm(failure)
        with deadline(failure, self._group.rank()):
            self._left.wait()

    def _listen(self) -> str | None:
        """Every rank leaves this loop after the same beat."""
        has_strayed = False
        while True:
            self._left.wait(_BEAT_SECONDS)
            report = (_FAILED, f"InputError: {STRAYED}".encode()) if has_strayed else self._report
            try:
                beats = self._beat(*report)
            except RuntimeError:
                return "Another rank has died: it was killed, or it has shown its own error."
            states = [beat.state for beat in beats]
            if has_strayed:
                return STRAYED
            if states[self._group.rank()] == _FAILED:
                return None
            if _FAILED in states:
                rank = states.index(_FAILED)
                text = beats[rank].error.rstrip(b"\0").decode(errors="replace")
                return f"Rank {rank} failed first, with {text}"
            if set(states) == {_FINISHED}:
                marks = {(beat.collectives, beat.checksum) for beat in beats}
                return STRAYED if len(marks) > 1 else None
            has_strayed = any(self._trail.contradicts(b.collectives, b.checksum) for b in beats)

    def _beat(self, state: int, error: bytes) -> list[_Beat]:
        packed = bytearray(_BEAT.pack(*self._trail.mark, state, error))
        mine = torch.frombuffer(packed, dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self._group.size())]
        dist.all_gather(everyone, mine, group=self._group)
        return [_Beat(*_BEAT.unpack(each.numpy().tobytes())) for each in everyone]
