"""Recognising a source, and seeing every kind as a spec with tables."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_gnn.builder.importers import gigl
from lightning_gnn.builder.options import Options
from lightning_gnn.builder.sources.files import File, is_url, parent
from lightning_gnn.builder.sources.resolver import FileResolver
from lightning_gnn.builder.spec.fields import Spec
from lightning_gnn.builder.spec.parsing import parse_spec
from lightning_gnn.builder.spec.yaml_loader import read_yaml
from lightning_gnn.distributed.hosts import Hosts
from lightning_gnn.errors import InputError
from lightning_gnn.graph.storage import checksum

SPEC_NAME = "graph.yaml"


@dataclass(frozen=True)
class Source:
    """A layout has its own `files`, and `plain` writes its tables into a given folder."""

    place: str
    plain: Callable[[Any], Mapping[str, Any]]
    base: str | None  # that paths are relative to; None: that folder
    home: str | None = None  # names the default root; None: the tables' folders do
    files: Callable[[], list[File]] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the build's options

    def spec(self, hosts: Hosts, inference: bool, folder: Path | None = None) -> Spec:
        """Collective."""
        resolver = FileResolver(self.base or str(folder), hosts)
        return parse_spec(self.plain(folder), self.place, resolver, inference)

    def default_root(self, options: Options, spread: bool) -> Path:
        if self.home or spread:
            homes = [("", self.home or str(Path(self.base or "", Path(self.place).name)))]
        else:
            # Not by file: a glob that gains a shard should replace its dataset, not add another.
            spec = self.spec(Hosts(), options.inference)
            firsts = [
                (n, (*t.files, *t.arrays.values())[:1])
                for n, t in [*spec.nodes.items(), *spec.edges.items()]
            ]
            homes = [(name, _folder_of(files[0])) for name, files in firsts if files]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        key = hashlib.sha256(json.dumps([homes, options.identity()]).encode()).hexdigest()
        return cache / "lightning_gnn" / f"{Path(homes[0][1]).name}-{key[:12]}"


@contextmanager
def origin_of(source: Any, inference: bool) -> Iterator[Source]:
    if isinstance(source, str | os.PathLike):
        yield _at(os.fspath(source), inference)
    elif isinstance(source, Mapping) and "gigl" in source:
        yield _of_gigl(source, inference)
    elif isinstance(source, Mapping):
        yield Source("spec", lambda _: source, str(Path.cwd()))
    else:
        from lightning_gnn.builder.importers.objects import convert  # loads pyarrow

        # Only its contents tell whether it has changed, so it is written out each time.
        with tempfile.TemporaryDirectory(prefix="lightning_gnn-") as name:
            plain = convert(source, Path(name))
            contents = "".join(checksum(path) for path in sorted(Path(name).iterdir()))
            home = f"{hashlib.sha256(contents.encode()).hexdigest()}/graphs"
            yield Source("the source", lambda _: plain, name, home)


def _at(location: str, inference: bool) -> Source:
    if not is_url(location):
        path = Path(location).expanduser()
        if not path.exists():
            raise InputError(
                f"{path} does not exist. Give the path of a spec or of a built dataset."
            )
        if not (path / SPEC_NAME).is_file() and (origin := _of_layout(path.resolve())):
            return origin
        location = str(_document_in(path) if path.is_dir() else path)
    plain = read_yaml(location)
    if gigl.is_task_config(plain):
        return _of_gigl({"gigl": location}, inference)
    return Source(str(File(location)), lambda _: plain, parent(location))


def _document_in(folder: Path) -> Path:
    if (folder / SPEC_NAME).is_file():
        return folder / SPEC_NAME
    configs = [path for path in sorted(folder.glob("*.y*ml")) if gigl.looks_like_task_config(path)]
    if len(configs) != 1:
        raise InputError(
            f"{folder} has no {SPEC_NAME}, and is no built dataset and no GiGL, OGB, GraphBolt or "
            f"TU dataset. Name the spec, or draft one with `lightning-gnn init`."
        )
    return configs[0]


def _of_gigl(given: Mapping[str, Any], inference: bool) -> Source:
    found = gigl.convert(given, inference)
    return Source(found.place, lambda _: found.spec, found.base, defaults=found.options)


def _of_layout(path: Path) -> Source | None:
    """Those whose tables must be written first."""
    from lightning_gnn.builder.importers.stored import find_layout  # loads pyarrow

    if not (layout := find_layout(path)):
        return None
    home = str(layout.path)
    return Source(home, layout.convert, None, home, lambda: [File(str(p)) for p in layout.files()])


def _folder_of(file: File) -> str:
    return parent(str(file)) if is_url(file.location) else str(file.path.resolve().parent)
