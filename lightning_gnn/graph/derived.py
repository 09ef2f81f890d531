"""Arrays that follow from a graph, are made when first needed, and are then shared like a build's.

A build never changes, so they lie outside it. Their folder is named after the build's contents.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock

from lightning_gnn.errors import InputError
from lightning_gnn.graph.file_maps import map_file
from lightning_gnn.graph.storage import BUILDS, MANIFEST, Build, read_array
from lightning_gnn.kernels.buffers import HUGE_PAGE

DERIVED = "derived"
_ORIGIN = "origin"  # has the build's path, by which a later sweep knows that it is gone


class Create(Protocol):
    """Allocates one of the arrays, filled with zeros."""

    def __call__(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray: ...


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_gnn"


def derived_arrays(
    build: Build | None, name: str, fill: Callable[[Create], None], with_dataset: bool = False
) -> dict[str, np.ndarray]:
    """The arrays that `fill` creates, by their names. `name` must identify them within the build.

    Of the processes that share the folder, one runs `fill` and the others wait, so it must not be
    collective. The folder is in the user's cache or, `with_dataset`, in the dataset's root if that
    can be written. Without a build, the arrays are in memory.
    """
    if build is None:
        return _in_memory(fill)
    homes = [user_cache()]
    if with_dataset and build.folder.parent.name == BUILDS:
        homes.insert(0, build.folder.parent.parent)
    try:
        folder = _find_or_write(
            build, [home / DERIVED / _digest(build) / name for home in homes], fill
        )
    except OSError as error:
        warnings.warn(
            f"Cannot write to {user_cache()} ({error}), so each process computes {name} and holds "
            "it in memory. Make room there, or set XDG_CACHE_HOME to a writable folder.",
            stacklevel=2,
        )
        return _in_memory(fill)
    arrays = {}
    for path in folder.glob("*.npy"):
        advice = f"Remove {folder}, which is then made again."
        arrays[path.stem] = read_array(map_file(path), path, advice)
        build.add_file(arrays[path.stem], path)
    return arrays


def scratch_arrays(fill: Callable[[Create], None], in_memory: bool) -> dict[str, np.ndarray]:
    """The arrays that `fill` creates, for this process alone.

    Unless `in_memory`, they are mapped from files that have no name left, and so go when they do.
    """
    if in_memory:
        return _in_memory(fill)
    arrays: dict[str, np.ndarray] = {}

    def create(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        try:
            user_cache().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=user_cache()) as folder:
                arrays[name] = _create_file(Path(folder), [], name, shape, dtype)
        except OSError as error:
            raise InputError(
                f"Cannot write to {user_cache()} ({error}). Make room there, or set "
                "XDG_CACHE_HOME to a writable folder."
            ) from None
        return arrays[name]

    fill(create)
    return arrays


def _in_memory(fill: Callable[[Create], None]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}

    def create(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        arrays[name] = np.zeros(shape, dtype)
        return arrays[name]

    fill(create)
    return arrays


def _find_or_write(build: Build, folders: list[Path], fill: Callable[[Create], None]) -> Path:
    """The first of the folders that exists, or else the first that can be written."""
    for folder in folders:
        if folder.is_dir():
            return folder
    for folder in folders[:-1]:
        with suppress(OSError):  # such as another user's dataset
            _write_once(build, folder, fill)
            return folder
    _write_once(build, folders[-1], fill)
    return folders[-1]


def _digest(build: Build) -> str:
    contents = json.dumps([build.manifest["schema"], build.manifest["files"]], sort_keys=True)
    return hashlib.sha256(contents.encode()).hexdigest()[:16]


def _write_once(build: Build, folder: Path, fill: Callable[[Create], None]) -> None:
    """Fill a draft and rename it, so that a folder that exists is whole."""
    _sweep(folder.parent.parent, keep=folder.parent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    (folder.parent / _ORIGIN).write_bytes(os.fsencode(build.folder))
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if folder.is_dir():
            return
        draft = folder.with_name(f"{folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)  # of a process that was killed
        draft.mkdir()
        maps: list[mmap.mmap] = []
        try:
            fill(partial(_create_file, draft, maps))
            for each in maps:
                each.flush()
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _create_file(
    folder: Path, maps: list[mmap.mmap], name: str, shape: tuple[int, ...], dtype: Any
) -> np.ndarray:
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    with (folder / f"{name}.npy").open("w+b") as file:
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        # Written out, as a full disk would kill a process that writes through the map; and in
        # whole huge pages, so that the page cache keeps them huge.
        end = start + math.prod(shape) * np.dtype(dtype).itemsize
        while file.tell() < end:
            file.write(bytes(min(HUGE_PAGE - file.tell() % HUGE_PAGE, end - file.tell())))
        file.flush()
        maps.append(mmap.mmap(file.fileno(), 0))
    return np.frombuffer(maps[-1], dtype, math.prod(shape), start).reshape(shape)


def _sweep(home: Path, keep: Path) -> None:
    """Remove what was derived from builds that are gone."""
    for origin in home.glob(f"*/{_ORIGIN}"):
        with suppress(FileNotFoundError):  # another process sweeps too
            build = os.fsdecode(origin.read_bytes())  # empty while it is being written
            if origin.parent != keep and build and not Path(build, MANIFEST).exists():
                shutil.rmtree(origin.parent, ignore_errors=True)
