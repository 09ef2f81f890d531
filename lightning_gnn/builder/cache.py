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

from lightning_gnn.builder.encoders.statistics import fits
from lightning_gnn.builder.options import Options
from lightning_gnn.builder.sources.files import File, is_url
from lightning_gnn.builder.sources.source import Source
from lightning_gnn.builder.spec.fields import LATER_FIELDS, Spec
from lightning_gnn.builder.storage import staging
from lightning_gnn.distributed.hosts import Hosts
from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.storage import FORMAT_VERSION, POINTER, read_record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildCache:
    """Every method is collective."""

    origin: Source
    root: Path
    options: Options
    hosts: Hosts

    def if_fresh(self) -> Graph | None:
        """On one machine, and without the lock, so that the root can be on a read-only disk."""
        stamp = self._stamp()
        graph, built_from = self._current(warn=False)
        return graph if graph and built_from == stamp and self._serves(graph, True) else None

    def run(self) -> Graph:
        stamp = self._stamp()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            shared = staging.is_shared(self.root, self.hosts)
            keeper = not shared or not self.hosts.rank  # of the root
            with FileLock(self.root / ".build.lock") if keeper else nullcontext():
                self.hosts.gather(None)
                folder = self._locked(stamp, shared, keeper)
                self.hosts.gather(None)
                return Graph.open(folder)
        except OSError as error:
            raise InputError(
                f"Cannot build in {self.root}: {error}. Choose a writable root with room."
            ) from error

    def _locked(self, stamp: str, shared: bool, keeper: bool) -> Path:
        graph, built_from = self._current(warn=True)
        folder = graph.path if graph else None
        manifest = graph.manifest if graph and self._serves(graph, shared) else {}
        del graph  # or our own hold on it would keep the old build on disk
        if all(self.hosts.gather(bool(manifest) and built_from == stamp)) and folder:
            return folder
        if keeper:
            staging.remove_unused(self.root, keep=folder)
        with staging.new_build(self.root, self.hosts) as (new, scratch):
            spec = self.origin.spec(self.hosts, self.options.inference, scratch)
            for file in (file for file in spec.files if file.reader == self.hosts.rank):
                file.fetch(scratch)
            before = self._local_stamps(spec)
            sources = self._digest(spec, File.checksum)
            known = manifest.get("sources", manifest.get("fingerprint"))
            if not all(self.hosts.gather(known == sources)) or not folder:
                self._build(spec, folder := new, scratch, sources, before, shared)
                if keeper:
                    staging.point_to(self.root, new, stamp)
                self.hosts.gather(None)
            elif keeper:
                staging.point_to(self.root, folder, stamp)
        self.hosts.gather(None)
        if keeper:
            staging.remove_unused(self.root, keep=folder)
        return folder

    def _build(
        self, spec: Spec, build: Path, scratch: Path, sources: str, before: list[Any], shared: bool
    ) -> None:
        # Imported here, so that training on a finished build never loads the table readers.
        from lightning_gnn.builder.context import BuildContext
        from lightning_gnn.builder.steps import write_arrays
        from lightning_gnn.builder.storage.output import Folder
        from lightning_gnn.builder.storage.scratch import Scratch

        options, hosts = self.options, self.hosts
        (log.info if options.progress else log.debug)("Building the dataset in %s", self.root)
        context = BuildContext(hosts, Scratch(scratch, options.memory_limit // 3), options)
        entries, borrowed = write_arrays(spec, Folder(build, context, not shared))
        if self._local_stamps(spec) != before:
            raise InputError(
                f"A source file changed while {self.root} was being built. Build again."
            )
        names = {"fingerprint": _hash([sources, options.like]), "sources": sources}
        names = names if borrowed else {"fingerprint": sources}
        staging.flush(build, hosts)
        if not shared or not hosts.rank:
            staging.seal(build, {**names, "options": options.identity(), **entries})
        hosts.gather(None)  # no machine switches before all can

    def _serves(self, graph: Graph, shared: bool) -> bool:
        """Whether it would do, if it were of the same sources."""
        spread = graph.manifest.get("spread", {})
        place = (None, None) if shared else (self.hosts.rank, self.hosts.size)
        like = self.options.like
        alike = "sources" not in graph.manifest if like is None else fits(graph.schema, like)
        mine = (spread.get("machine"), spread.get("machines")) == place
        return alike and mine and not self.options.force

    def _current(self, warn: bool) -> tuple[Graph | None, str | None]:
        """The root's dataset if it is whole, and the stamp of its sources."""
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
        """Cheap, and changes with the sources and the options."""
        if files := self.origin.files:
            stamps = [[str(file), file.stamp()] for file in files()]
            return _hash(self.hosts.gather([stamps, self.options.identity()]))
        return self._digest(self.origin.spec(self.hosts, self.options.inference), File.stamp)

    def _local_stamps(self, spec: Spec) -> list[Any]:
        files = self.origin.files() if self.origin.files else spec.files
        return [f.stamp() for f in files if f.reader == self.hosts.rank and not is_url(f.location)]

    def _digest(self, spec: Spec, describe: Callable[[File], Any]) -> str:
        """A hash of the spec and options, in which `describe` stands for each file."""
        try:
            mine = [describe(f) if f.reader == self.hosts.rank else None for f in spec.files]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        everyone = zip(*self.hosts.gather(mine))
        known = {id(f): next(filter(None, found), None) for f, found in zip(spec.files, everyone)}

        def entries(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: v for k, v in fields if k != "place" and (v or k not in LATER_FIELDS)}

        plain = [FORMAT_VERSION, asdict(spec, dict_factory=entries), self.options.identity()]
        digest = _hash(plain, lambda file: known[id(file)])
        if len(set(self.hosts.gather(digest))) > 1:
            raise InputError("The machines have different specs or options. Give all the same.")
        return digest


def _hash(plain: Any, default: Callable[[Any], Any] | None = None) -> str:
    return hashlib.sha256(json.dumps(plain, default=default).encode()).hexdigest()
