"""Keeping a temporary dataset on disk while its path is on the way to another process.

A process that has a build open holds a lock on it. But a stored graph is pickled as its path, and
the sender may let go of it before the receiver has started.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

LEASE_SECONDS = 15 * 60
_LEASE = ".lease"  # a file in the root, whose time is the end of the lease


def enable(root: Path) -> None:
    if not (root / _LEASE).exists():
        (root / _LEASE).touch()


def renew(build: Path) -> None:
    """Lease the root of `build`, if it is one that takes leases."""
    end = time.time() + LEASE_SECONDS
    with suppress(OSError):  # any other root has no such file, and may be read-only
        os.utime(build.parent.parent / _LEASE, (end, end))


def is_leased(root: Path) -> bool:
    lease = root / _LEASE
    return lease.exists() and lease.stat().st_mtime > time.time()
