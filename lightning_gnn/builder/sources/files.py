"""Source files, on this machine or behind a URL: finding, identifying and opening them."""

from __future__ import annotations

import bz2
import glob
import gzip
import hashlib
import io
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lightning_gnn.errors import InputError
from lightning_gnn.graph.storage import checksum

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_GLIMPSE = 1 << 16


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def join(base: str, name: str) -> str:
    if is_url(name):
        return name
    name = os.path.expanduser(name)
    return (
        f"{base}/{name}" if is_url(base) and not os.path.isabs(name) else os.path.join(base, name)
    )


def parent(location: str) -> str:
    return (
        location.rpartition("/")[0] if is_url(location) else str(Path(location).absolute().parent)
    )


class File:
    """`reader` is the machine that reads it. A URL must be `fetch`ed before its `path` is used."""

    def __init__(self, location: str, reader: int = 0) -> None:
        self.location, self.reader = location, reader
        self.path = Path(location)

    def __str__(self) -> str:
        # A query can hold a secret.
        return self.location.partition("?")[0] if is_url(self.location) else self.location

    def __deepcopy__(self, _: Any) -> File:
        return self

    @property
    def suffixes(self) -> tuple[str, str]:
        """That of its format, and that of its compression or ""."""
        name = PurePosixPath(str(self).lower())
        packed = name.suffix in COMPRESSED
        return (name.with_suffix("").suffix, name.suffix) if packed else (name.suffix, "")

    def stamp(self) -> Any:
        """Cheap, and changes with the contents."""
        if is_url(self.location):
            with _remote(self.location) as (system, path):
                info = system.info(path)
            marks = ("etag", "md5", "modified", "mtime", "updated", "created", "generation")
            known = {k: str(v) for k, v in info.items() if any(m in k.lower() for m in marks)}
            return [str(self), info.get("size"), known or os.urandom(8).hex()]
        # ctime too: copying tools restore mtime, but cannot restore ctime.
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def glimpse(self) -> tuple[int, str]:
        """Its size and a hash of both ends, by which machines tell that they mean one file."""
        if is_url(self.location):
            return self.stamp()[1] or 0, ""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            head = file.read(_GLIMPSE)
            file.seek(max(size - _GLIMPSE, 0))
            return size, hashlib.sha256(head + file.read()).hexdigest()

    def checksum(self) -> str:
        return checksum(self.path)

    def fetch(self, folder: Path) -> None:
        """Download it once, as it is hashed and then read."""
        if is_url(self.location):
            with (
                _remote(self.location) as (system, path),
                system.open(path, "rb", **_streaming(system)) as source,
                tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy,
            ):
                shutil.copyfileobj(source, copy, 1 << 22)
            self.path = Path(copy.name)

    def head(self, count: int) -> bytes:
        """The first bytes as they are stored."""
        if not is_url(self.location):
            with self.path.open("rb") as file:
                return file.read(count)
        with (
            _remote(self.location) as (system, path),
            system.open(path, "rb", **_streaming(system)) as file,
        ):
            data = b""
            while len(data) < count and (more := file.read(count - len(data))):
                data += more
            return data

    def open(self, compression: str | None = None) -> IO[bytes]:
        """Its bytes, decompressed as its name says."""
        compression = self.suffixes[1] if compression is None else compression
        if compression in (".zst", ".lz4"):
            import pyarrow as pa

            codec = "zstd" if compression == ".zst" else "lz4"
            return io.BufferedReader(pa.input_stream(str(self.path), codec))
        if compression == ".zip":
            with zipfile.ZipFile(self.path) as archive:
                names = [n for n in archive.namelist() if not n.endswith("/") and _is_shown(n)]
                if len(names) != 1:
                    raise InputError(f"{self} holds {len(names)} files, not one table. Unpack it.")
                return archive.open(names[0])
        opener: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(compression, open)
        return opener(self.path, "rb")


def matches(base: str, pattern: str) -> dict[str, str]:
    """The files that a path, a folder or a glob means, by names that hold on every machine."""
    whole = join(base, pattern)
    if not is_url(whole):
        pattern = os.path.expanduser(pattern)
        if os.path.isfile(whole):
            return {pattern: whole}
        found = glob.glob(pattern, root_dir=base, recursive=True)
        names, folders = list(found), [n for n in found if _is_shown(os.path.basename(n))]
        for folder in [pattern] if os.path.isdir(whole) else folders:
            inside = glob.glob("**", root_dir=join(base, folder), recursive=True)
            names += [os.path.join(folder, name) for name in inside if _is_shown(name)]
        for path in (join(base, name) for name in names if not os.path.exists(join(base, name))):
            raise InputError(f"{path} is a link that leads nowhere. Mend or remove it.")
        return {n: join(base, n) for n in sorted(set(names)) if os.path.isfile(join(base, n))}
    with _remote(whole) as (system, path):
        web = "http" in system.protocol
        if "*" in whole.partition("?")[0] or (not web and glob.has_magic(path)):
            names = [name for name in system.glob(path) if system.isfile(name)]
        elif not (web and whole.endswith("/")) and system.isfile(path):
            return {whole: whole}
        else:
            names = [n for n in system.find(path) if _is_shown(n.removeprefix(path.rstrip("/")))]
        return {name: system.unstrip_protocol(name) for name in sorted(names)}


def _is_shown(name: str) -> bool:
    """Not `_SUCCESS`, `.crc` and the like."""
    return not any(part.startswith((".", "_")) for part in PurePosixPath(name).parts)


def _streaming(system: Any) -> dict[str, int]:
    return {"block_size": 0} if "http" in system.protocol else {}  # many servers have no ranges


@contextmanager
def _remote(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    try:
        yield fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except InputError:
        raise
    except Exception as error:  # each protocol's package has its own
        reason = f"{type(error).__name__}: {error}".replace(url, str(File(url)))
        raise InputError(f"Cannot read {File(url)}: {reason:.300}") from None
