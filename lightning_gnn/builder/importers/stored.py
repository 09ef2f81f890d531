"""Recognising a dataset on disk by the files that it has."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gnn.builder.importers import graphbolt, matrices, ogb, tu
from lightning_gnn.builder.importers.archives import unpack
from lightning_gnn.builder.sources.files import File
from lightning_gnn.builder.sources.formats import unknown_source
from lightning_gnn.errors import InputError

_TU_MARK = "_graph_indicator.txt"


class Importer(NamedTuple):
    path: Path
    convert: Callable[[Path], dict[str, Any]]  # writes tables into a folder, and gives their spec
    files: Callable[[], Iterable[Path]]  # that it reads


def find_importer(path: Path) -> Importer | None:
    """Return an importer for an archive, a sparse matrix, or a TU, GraphBolt or OGB dataset."""
    convert = _file_converter(path) if path.is_file() else None
    if convert:
        return Importer(path, partial(convert, path), lambda: [path])
    indicators = list(path.glob(f"*{_TU_MARK}"))
    if not indicators:
        indicators = list(path.glob(f"raw/*{_TU_MARK}"))
    if len(indicators) == 1:
        prefix = indicators[0].with_name(indicators[0].name.removesuffix(_TU_MARK))
        return Importer(prefix, partial(tu.convert, prefix), lambda: _files(prefix.parent, "*.txt"))
    if (path / graphbolt.METADATA).is_file() or path.name == graphbolt.METADATA:
        folder = path if path.is_dir() else path.parent
        return Importer(
            folder, partial(graphbolt.convert, folder), partial(graphbolt.files, folder)
        )
    if any(path.glob("raw/num-node-*")) or (path / "raw/data.npz").is_file():
        files = partial(_files, path, "raw/**/*", "split/**/*")
        return Importer(path, partial(ogb.convert, path), files)
    return None


def _file_converter(path: Path) -> Callable[[Path, Path], dict[str, Any]] | None:
    suffix, compression = File(str(path)).suffixes
    if compression == ".zip":
        return _from_zip
    if suffix in (".mtx", ".mm"):
        return matrices.from_matrix_market
    if suffix == ".npz" and not compression:
        return matrices.from_npz
    return None


def _files(folder: Path, *patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def _from_zip(path: Path, folder: Path) -> dict[str, Any]:
    inside = folder / "unpacked"
    unpack(path, inside)
    subfolders = sorted(each for each in inside.iterdir() if each.is_dir())
    candidates = [inside, *subfolders]
    matrix_files = [each for each in inside.rglob("*.mtx") if not each.name.startswith(".")]
    if len(matrix_files) == 1:
        candidates += matrix_files
    for candidate in candidates:
        importer = find_importer(candidate)
        if importer:
            try:
                return importer.convert(folder)
            except InputError as error:
                raise InputError(str(error).replace(str(inside), str(path))) from None
    raise unknown_source(
        f"{path} holds no OGB, GraphBolt or TU dataset, and not just one .mtx file. Unpack it, and "
        "name the file to read."
    )
