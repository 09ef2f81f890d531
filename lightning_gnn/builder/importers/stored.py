"""Recognising a layout on disk by the files that it has."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gnn.builder.importers import graphbolt, objects, ogb, tu
from lightning_gnn.builder.importers.archives import unpack
from lightning_gnn.errors import InputError

_TU_MARK = "_graph_indicator.txt"


class Layout(NamedTuple):
    path: Path
    convert: Callable[[Path], dict[str, Any]]  # writes tables into a folder, and gives their spec
    files: Callable[[], Iterable[Path]]  # that it reads


def find_layout(path: Path) -> Layout | None:
    if path.is_file() and path.suffix.lower() in (".zip", ".npz"):
        convert = _from_zip if path.suffix.lower() == ".zip" else objects.from_npz
        return Layout(path, partial(convert, path), lambda: [path])
    if len(marks := [*path.glob(f"*{_TU_MARK}")] or [*path.glob(f"raw/*{_TU_MARK}")]) == 1:
        prefix = marks[0].with_name(marks[0].name.removesuffix(_TU_MARK))
        return Layout(prefix, partial(tu.convert, prefix), lambda: _files(prefix.parent, "*.txt"))
    if (path / graphbolt.METADATA).is_file() or path.name == graphbolt.METADATA:
        path = path if path.is_dir() else path.parent
        return Layout(path, partial(graphbolt.convert, path), partial(graphbolt.files, path))
    if any(path.glob("raw/num-node-*")) or (path / "raw/data.npz").is_file():
        files = partial(_files, path, "raw/**/*", "split/**/*")
        return Layout(path, partial(ogb.convert, path), files)
    return None


def _files(folder: Path, *patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def _from_zip(path: Path, folder: Path) -> dict[str, Any]:
    unpack(path, inside := folder / "unpacked")
    for place in (inside, *sorted(each for each in inside.iterdir() if each.is_dir())):
        if layout := find_layout(place):
            try:
                return layout.convert(folder)
            except InputError as error:
                raise InputError(str(error).replace(str(inside), str(path))) from None
    raise InputError(f"{path} holds no OGB, GraphBolt or TU dataset. Unpack it, and name its spec.")
