"""Writing a build beside the current one, and switching to it atomically."""

import errno
import fcntl
import json
import math
import mmap
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lightning_gnn.graph.lists import Lists
from lightning_gnn.graph.storage import BUILDS, FORMAT, FORMAT_VERSION, MANIFEST, POINTER, checksum
from lightning_gnn.kernels.buffers import prefer_huge_pages

# Marks the folders that we made: no other is ever removed.
_MARKER = ".lightning_gnn"


class Folder:
    """A directory that arrays are written into through memory maps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def create(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        path = self.path / f"{name}.npy"
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        with path.open("w+b") as file:
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            size = start + math.prod(shape) * np.dtype(dtype).itemsize
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                # Claim the space now: a full disk is an OSError here, but SIGBUS through the map.
                os.posix_fallocate(file.fileno(), 0, size)
            data = mmap.mmap(file.fileno(), size)
        # The pages that the build leaves in the cache are the ones that training will map.
        prefer_huge_pages(data)
        return np.frombuffer(data, dtype, offset=start).reshape(shape)

    def save(self, name: str, array: np.ndarray) -> None:
        self.create(name, array.shape, array.dtype)[...] = array

    def save_lists(self, lists: Lists) -> None:
        self.save("indptr", lists.indptr)
        self.save("indices", lists.indices)


@contextmanager
def new_build(root: Path, fingerprint: str) -> Iterator[Folder]:
    """A folder for a build, removed again if the body fails. Call it under the root's lock."""
    path = root / BUILDS / f"{fingerprint[:12]}-{uuid.uuid4().hex[:8]}"
    path.mkdir(parents=True)
    try:
        (path / _MARKER).touch()
        yield Folder(path)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise


def seal(build: Folder, manifest: dict[str, Any]) -> None:
    """Flush every file, then write the manifest, which is what makes a build complete."""
    files = {}
    for path in sorted(build.path.rglob("*")):
        if path.is_file() and path.name != _MARKER:
            entry = {"bytes": path.stat().st_size, "sha256": checksum(path)}
            files[path.relative_to(build.path).as_posix()] = entry
        _sync(path)
    _write_record(build.path / MANIFEST, {**manifest, "files": files})
    _sync(build.path.parent)


def point_to(root: Path, build: Path, stamp: str) -> None:
    _write_record(root / POINTER, {"build": build.name, "stamp": stamp})


def remove_unused(root: Path, keep: Path | None) -> None:
    """Remove our other builds, finished or not, unless a process has them open."""
    for marker in (root / BUILDS).glob(f"*/{_MARKER}"):
        folder = marker.parent
        if folder.is_symlink() or (keep and folder.name == keep.name):
            continue
        with (folder / MANIFEST).open("ab") as manifest:
            try:
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    continue
                raise
            (folder / MANIFEST).unlink()  # first, so that what is left never opens as complete
        shutil.rmtree(folder, ignore_errors=True)


def _write_record(path: Path, record: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **record}, indent=1))
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
