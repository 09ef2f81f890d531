"""Deciding whether a root needs a new build, and making it safely."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightning_gnn.builder.encoders.statistics import is_encoded_like
from lightning_gnn.builder.options import Options
from lightning_gnn.builder.sources.files import File, is_url
from lightning_gnn.builder.sources.source import Source
from lightning_gnn.builder.spec.fields import LATER_FIELDS, Spec
from lightning_gnn.builder.storage import staging
from lightning_gnn.builder.storage.disk import cannot_build
from lightning_gnn.distributed.hosts import Hosts
from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.reverses import is_doubled
from lightning_gnn.graph.storage import FORMAT_VERSION, POINTER, read_record

log = logging.getLogger(__name__)
# Folders' names enter the fingerprint only if a column is read from them, which a build finds out.
_UNHASHED = ("place", "partition_cells")


@dataclass(frozen=True)
class BuildCache:
    """Keeps the dataset under `root` up to date with its source. Every method is collective.

    Two hashes tell whether it is. The *stamp* covers the files' metadata and is cheap. If that has
    changed, the *content hash* decides between a new build and a new stamp for the old one.
    """

    source: Source
    root: Path
    options: Options
    hosts: Hosts

    def open_if_fresh(self) -> Graph | None:
        """Return the dataset if it is up to date. This is for a build on one machine.

        It takes no lock, so that the root can be on a read-only disk.
        """
        stamp = self._stamp()
        graph, stored_stamp = self._open_current(warn=False)
        if graph and stored_stamp == stamp and self._is_reusable(graph, shared=True):
            _warn_if_doubled(graph)
            return graph
        return None

    def run(self) -> Graph:
        """Lock the root, build unless it is up to date, and open the dataset."""
        stamp = self._stamp()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            shared = staging.is_shared(self.root, self.hosts)
            owns_root = not shared or self.hosts.rank == 0
            with FileLock(self.root / ".build.lock") if owns_root else nullcontext():
                self.hosts.gather(None)
                folder = self._update(stamp, shared, owns_root)
                self.hosts.gather(None)
                graph = Graph.open(folder)
        except OSError as error:
            raise cannot_build(self.root, error) from error
        _warn_if_doubled(graph)
        return graph

    def _update(self, stamp: str, shared: bool, owns_root: bool) -> Path:
        """Return the folder of an up-to-date build. The caller holds the root's lock."""
        graph, stored_stamp = self._open_current(warn=True)
        folder = graph.path if graph else None
        manifest = graph.manifest if graph and self._is_reusable(graph, shared) else {}
        del graph  # or our own hold on it would keep the old build on disk
        is_fresh = bool(manifest) and stored_stamp == stamp
        if all(self.hosts.gather(is_fresh)) and folder:
            return folder

        if owns_root:
            staging.remove_unused(self.root, keep=folder)
        with staging.new_build(self.root, self.hosts) as (new_folder, scratch):
            spec = self.source.spec(self.hosts, self.options.inference, scratch)
            for file in spec.files:
                if file.reader == self.hosts.rank:
                    file.fetch(scratch)
            stamps_before = self._local_stamps(spec)
            files_hash = self._digest(spec, File.checksum)
            unchanged = all(self.hosts.gather(_has_content(manifest, spec, files_hash)))
            if not unchanged or not folder:
                folder = new_folder
                self._build(spec, folder, scratch, files_hash, stamps_before, shared)
                if owns_root:
                    staging.point_to(self.root, folder, stamp)
                self.hosts.gather(None)
            elif owns_root:
                staging.point_to(self.root, folder, stamp)
        self.hosts.gather(None)
        if owns_root:
            staging.remove_unused(self.root, keep=folder)
        return folder

    def _build(
        self,
        spec: Spec,
        build: Path,
        scratch: Path,
        files_hash: str,
        stamps_before: list[Any],
        shared: bool,
    ) -> None:
        # Imported here, so that training on a finished build never loads the table readers.
        from lightning_gnn.builder.context import BuildContext
        from lightning_gnn.builder.steps import write_arrays
        from lightning_gnn.builder.storage.output import Folder
        from lightning_gnn.builder.storage.scratch import Scratch

        options, hosts = self.options, self.hosts
        report = log.info if options.progress else log.debug
        report("Building the dataset in %s", self.root)
        context = BuildContext(hosts, Scratch(scratch, options.memory_limit // 3), options)
        folder = Folder(build, context, is_private=not shared)
        entries, uses_encode_like = write_arrays(spec, folder)
        if self._local_stamps(spec) != stamps_before:
            raise InputError(
                f"A source file changed while {self.root} was being built. Build again."
            )
        hashes = {"fingerprint": files_hash, "content_hash": _with_folders(files_hash, spec)}
        if uses_encode_like:
            hashes["fingerprint"] = _hash([files_hash, options.encode_like])
            hashes["sources"] = files_hash
        if folder.corrections:
            hashes["fingerprint"] = _hash([hashes["fingerprint"], sorted(folder.corrections)])
        staging.flush(build, hosts)
        if not shared or hosts.rank == 0:
            staging.seal(build, {**hashes, "options": options.identity(), **entries})
        hosts.gather(None)  # no machine switches before all can

    def _is_reusable(self, graph: Graph, shared: bool) -> bool:
        """Return whether `graph` can be kept, provided that its sources are unchanged."""
        spread = graph.manifest.get("spread", {})
        stored_part = (spread.get("machine"), spread.get("machines"))
        expected_part = (None, None) if shared else (self.hosts.rank, self.hosts.size)
        if self.options.encode_like is None:
            same_encoding = "sources" not in graph.manifest
        else:
            same_encoding = is_encoded_like(graph.schema, self.options.encode_like)
        return same_encoding and stored_part == expected_part and not self.options.force

    def _open_current(self, warn: bool) -> tuple[Graph | None, str | None]:
        """Return the root's dataset and the stamp of its sources, if it is undamaged."""
        if not (self.root / POINTER).exists():
            return None, None
        stamp = read_record(self.root / POINTER).get("stamp")  # raises if the file is not ours
        try:
            return Graph.open(self.root), stamp
        except InputError as error:
            if warn:
                log.warning(
                    "The dataset in %s is damaged and will be built again: %s", self.root, error
                )
            return None, None

    def _stamp(self) -> str:
        """Return a hash that is cheap to compute and changes with the sources and the options."""
        if self.source.files:
            stamps = [[str(file), file.stamp()] for file in self.source.files()]
            return _hash(self.hosts.gather([stamps, self.options.identity()]))
        spec = self.source.spec(self.hosts, self.options.inference)
        return _with_folders(self._digest(spec, File.stamp), spec)

    def _local_stamps(self, spec: Spec) -> list[Any]:
        files = self.source.files() if self.source.files else spec.files
        return [f.stamp() for f in files if f.reader == self.hosts.rank and not is_url(f.location)]

    def _digest(self, spec: Spec, describe: Callable[[File], Any]) -> str:
        """Hash the spec and the options, with `describe(file)` in place of each file."""
        try:
            local = [describe(f) if f.reader == self.hosts.rank else None for f in spec.files]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        descriptions = {}
        for file, by_machine in zip(spec.files, zip(*self.hosts.gather(local))):
            descriptions[id(file)] = next((each for each in by_machine if each), None)

        def hashed_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: v for k, v in fields if k not in _UNHASHED and (v or k not in LATER_FIELDS)}

        data = [FORMAT_VERSION, asdict(spec, dict_factory=hashed_fields), self.options.identity()]
        digest = _hash(data, default=lambda file: descriptions[id(file)])
        if len(set(self.hosts.gather(digest))) > 1:
            raise InputError("The machines have different specs or options. Give all the same.")
        return digest


def _with_folders(digest: str, spec: Spec) -> str:
    """Add to a hash the cells that folders' names state, so that renaming one is a change."""
    cells = [table.partition_cells for table in spec.tables]
    return _hash([digest, cells]) if any(cells) else digest


def _has_content(manifest: dict[str, Any], spec: Spec, files_hash: str) -> bool:
    if "content_hash" in manifest:
        return manifest["content_hash"] == _with_folders(files_hash, spec)
    # From release 0.1.0, which read nothing from folders' names.
    return manifest.get("sources", manifest.get("fingerprint")) == files_hash


def _warn_if_doubled(graph: Graph) -> None:
    """Warn of a build in which release 0.1.0 has doubled a table that lists both directions.

    It is not replaced unasked, as the checkpoints that were trained on it resume on no other.
    """
    if "content_hash" in graph.manifest or graph.part:
        return
    for relation, edge in graph.schema.edges.items():
        if edge.reverse == relation[1] and is_doubled(graph, relation):
            log.warning(
                "%s holds most edges of %r more than once. The release that built it doubled an "
                "`undirected` table that lists both directions. Build with `force=true` to correct "
                "that, in another root if a run must still resume on this one.",
                graph.path,
                relation[1],
            )


def _hash(data: Any, default: Callable[[Any], Any] | None = None) -> str:
    return hashlib.sha256(json.dumps(data, default=default).encode()).hexdigest()
