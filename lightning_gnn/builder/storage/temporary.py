"""The default roots of sources in memory, of which the cache keeps only the latest few.

Such a root is named after the source's contents, so each change to the source makes another.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock

from lightning_gnn.builder.storage import staging
from lightning_gnn.builder.storage.disk import cannot_build
from lightning_gnn.graph import leases
from lightning_gnn.graph.storage import BUILDS

KEPT_ROOTS = 4
# Marks a root that may be removed. Its time is that of the last use. A build holds its lock.
_MARKER = ".temporary"


@contextmanager
def temporary_root(root: Path) -> Iterator[None]:
    """Hold `root` for a build, and afterwards remove the older temporary roots beside it."""
    try:
        marker = _hold(root)
    except OSError as error:
        raise cannot_build(root, error) from error
    if marker is None:
        yield
        return
    with marker:
        yield
        leases.enable(root)
        with _cache_lock(root):
            _remove_old_roots(root.parent)


def make_permanent(root: Path) -> None:
    """Never remove `root`, which the user has named."""
    if os.access(root / _MARKER, os.W_OK):
        with _cache_lock(root):
            (root / _MARKER).unlink(missing_ok=True)


def _cache_lock(root: Path) -> FileLock:
    """Return the lock under which the temporary roots are made and removed."""
    return FileLock(root.parent / f"{_MARKER}.lock")


def _hold(root: Path) -> IO[bytes] | None:
    """Make the root if need be, and return its locked marker. A permanent root has none."""
    if root.is_dir() and not os.access(root.parent, os.W_OK):
        return None  # a cache on a read-only disk does not grow
    root.parent.mkdir(parents=True, exist_ok=True)
    with _cache_lock(root):
        if root.is_dir() and not (root / _MARKER).exists():
            return None
        root.mkdir(exist_ok=True)
        marker = (root / _MARKER).open("a+b")
        fcntl.flock(marker, fcntl.LOCK_SH)
        os.utime(root / _MARKER)
    return marker


def _remove_old_roots(cache: Path) -> None:
    ours = [marker for marker in cache.glob(f"*/{_MARKER}") if os.access(marker, os.W_OK)]
    ours.sort(key=lambda marker: marker.stat().st_mtime_ns, reverse=True)
    for marker in ours[KEPT_ROOTS:]:
        root = marker.parent
        if root.is_symlink() or leases.is_leased(root):
            continue
        with marker.open("ab") as file:
            if not staging.try_lock(file):
                continue
        staging.remove_unused(root, keep=None)
        if not any((root / BUILDS).glob("*")):
            shutil.rmtree(root, ignore_errors=True)
