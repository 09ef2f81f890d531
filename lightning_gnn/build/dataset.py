"""`build_dataset`: deciding whether to build, and doing it safely."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightning_gnn.build import foreign, staging
from lightning_gnn.build.spec import Spec, load_spec
from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.storage import FORMAT_VERSION, POINTER, checksum, read_record

log = logging.getLogger(__name__)
SpecSource = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]
PARTITIONERS = ("hash", "range")
# Hashed only where set: a checkpoint resumes only on the fingerprint that it was trained on.
_OPTIONAL = ("graph", "graphs", "label_edges", "outward")


def build_dataset(
    spec: SpecSource,
    root: str | os.PathLike[str] | None = None,
    *,
    partitions: int = 1,
    partitioner: str = "hash",
    force: bool = False,
    progress: bool = True,
) -> Graph:
    """Build the tables that a spec names into a stored dataset, unless it is up to date.

    A build that fails or is killed leaves the previous one in place, and so does one that succeeds
    while a process still has it open. Builds of one root wait for each other.

    Args:
        spec: A YAML file, a folder that holds `graph.yaml`, or the same content as a mapping.
            Or a collection of small graphs: a folder in the TU layout, or a sequence of PyG graphs.
        root: Where the dataset goes. Defaults to a folder under `~/.cache/lightning_gnn`.
        partitions: How many contiguous id ranges each node type is cut into.
        partitioner: "hash" of the original ids, or "range" over the sorted ids.
        force: Build even if nothing has changed.
        progress: Log the steps, and show a bar for those that take long.
    """
    options = check_options(partitions, partitioner)
    if foreign.is_foreign(spec):
        with foreign.as_tables(spec) as (tables, home):
            root = _cache_root([("", home)], options) if root is None else root
            return build_dataset(tables, root, force=force, progress=progress, **options)
    parsed = load_spec(spec)
    root = Path(root).expanduser() if root is not None else _default_root(parsed, options)
    stamp = _digest(parsed, options, _file_stamp)
    # First without the lock, so that a finished dataset can sit on a read-only disk.
    graph, built_from = _current(root)
    if graph and built_from == stamp and not force:
        return graph
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".build.lock"):
            graph, built_from = _current(root)
            if graph and built_from == stamp and not force:
                return graph
            fingerprint = _digest(parsed, options, checksum)
            folder = graph.path if graph else None
            stale = force or graph is None or graph.fingerprint != fingerprint
            del graph  # or our own hold on it would keep the old build on disk
            if stale or folder is None:
                staging.remove_unused(root, keep=folder)
                folder = _build(parsed, root, options, fingerprint, stamp, progress)
            staging.point_to(root, folder, stamp)
            staging.remove_unused(root, keep=folder)
            return Graph.open(folder)
    except OSError as error:
        raise InputError(
            f"Cannot build in {root}: {error}. Choose a root that is writable and has room."
        ) from error


def check_options(partitions: int, partitioner: str) -> dict[str, Any]:
    check_choice("partitioner", partitioner, PARTITIONERS)
    return {"partitions": check_int("partitions", partitions, 1), "partitioner": partitioner}


def _build(
    spec: Spec, root: Path, options: dict[str, Any], fingerprint: str, stamp: str, progress: bool
) -> Path:
    # Imported here, so that training on a finished build never loads the table readers.
    from lightning_gnn.build.assemble import write_arrays

    (log.info if progress else log.debug)("Building the dataset in %s", root)
    with staging.new_build(root, fingerprint) as build:
        entries = write_arrays(spec, build, progress=progress, **options)
        if _digest(spec, options, _file_stamp) != stamp:
            raise InputError(f"A source file changed while {root} was being built. Build again.")
        staging.seal(build, {"fingerprint": fingerprint, "options": options, **entries})
    return build.path


def _current(root: Path) -> tuple[Graph | None, str | None]:
    """The root's dataset if it is whole, and the stamp of the sources that it was built from."""
    if not (root / POINTER).exists():
        return None, None
    stamp = read_record(root / POINTER).get("stamp")  # raises if the file is not ours
    try:
        return Graph.open(root), stamp
    except InputError as error:
        log.warning("The dataset in %s is damaged and will be built again: %s", root, error)
        return None, None


def _digest(spec: Spec, options: dict[str, Any], describe: Callable[[Path], Any]) -> str:
    """A hash of the spec and options, in which `describe` stands for each file."""

    def entries(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        kept = {k: v for k, v in fields if k != "place" and (v or k not in _OPTIONAL)}
        return kept | ({"files": [describe(f) for f in kept["files"]]} if "files" in kept else {})

    try:
        plain = asdict(spec, dict_factory=entries)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return hashlib.sha256(json.dumps([FORMAT_VERSION, plain, options]).encode()).hexdigest()


def _file_stamp(path: Path) -> tuple[int, ...]:
    # ctime too: copying tools restore mtime, but cannot restore ctime.
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _default_root(spec: Spec, options: dict[str, Any]) -> Path:
    # Not by file: a glob that gains a shard should replace its dataset, not add another.
    tables = [*spec.nodes.items(), *spec.edges.items()]
    homes = [(name, str(table.files[0].resolve().parent)) for name, table in tables if table.files]
    return _cache_root(homes, options)


def _cache_root(homes: list[tuple[str, str]], options: dict[str, Any]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = hashlib.sha256(json.dumps([homes, options]).encode()).hexdigest()
    return cache / "lightning_gnn" / f"{Path(homes[0][1]).name}-{key[:12]}"
