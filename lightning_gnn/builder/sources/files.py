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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lightning_gnn.errors import InputError
from lightning_gnn.graph.storage import checksum

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_SIGNATURE_BYTES = 1 << 16


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def join(base: str, name: str) -> str:
    if is_url(name):
        return name
    name = os.path.expanduser(name)
    if is_url(base) and not os.path.isabs(name):
        return f"{base}/{name}"
    return os.path.join(base, name)


def parent(location: str) -> str:
    if is_url(location):
        return location.rpartition("/")[0]
    return str(Path(location).absolute().parent)


class File:
    """A local or remote source file, which the machine of rank `reader` reads.

    For a URL, call `fetch` before using `path`.
    """

    def __init__(self, location: str, reader: int = 0) -> None:
        self.location = location
        self.reader = reader
        self.path = Path(location)

    def __str__(self) -> str:
        # A query can hold a secret.
        return self.location.partition("?")[0] if is_url(self.location) else self.location

    def __deepcopy__(self, _: Any) -> File:
        # `dataclasses.asdict` copies a spec's values, and the fingerprint looks files up by `id`.
        return self

    @property
    def suffixes(self) -> tuple[str, str]:
        """The suffix of its format, and that of its compression or ""."""
        name = PurePosixPath(str(self).lower())
        if name.suffix in COMPRESSED:
            return name.with_suffix("").suffix, name.suffix
        return name.suffix, ""

    def stamp(self) -> Any:
        """Return metadata that is cheap to get and changes with the contents."""
        if is_url(self.location):
            with _remote(self.location) as (system, path):
                info = system.info(path)
            words = ("etag", "md5", "modified", "mtime", "updated", "created", "generation")
            version = {}
            for key, value in info.items():
                if any(word in key.lower() for word in words):
                    version[key] = str(value)
            # A file whose server tells no version counts as changed every time.
            return [str(self), info.get("size"), version or os.urandom(8).hex()]
        # ctime too: copying tools restore mtime, but cannot restore ctime.
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def signature(self) -> tuple[int, str]:
        """Return its size and a hash of both ends, by which machines compare their copies."""
        if is_url(self.location):
            return self.stamp()[1] or 0, ""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            head = file.read(_SIGNATURE_BYTES)
            file.seek(max(size - _SIGNATURE_BYTES, 0))
            return size, hashlib.sha256(head + file.read()).hexdigest()

    def checksum(self) -> str:
        return checksum(self.path)

    def fetch(self, folder: Path) -> None:
        """Download a remote file into `folder`, so that hashing and reading share one transfer."""
        if is_url(self.location):
            with (
                _remote(self.location) as (system, path),
                system.open(path, "rb", **_streaming(system)) as source,
                tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy,
            ):
                shutil.copyfileobj(source, copy, 1 << 22)
            self.path = Path(copy.name)

    def head(self, count: int) -> bytes:
        """Return the first `count` bytes, without decompressing them."""
        if not is_url(self.location):
            with self.path.open("rb") as file:
                return file.read(count)
        with (
            _remote(self.location) as (system, path),
            system.open(path, "rb", **_streaming(system)) as file,
        ):
            data = b""
            while len(data) < count:
                more = file.read(count - len(data))
                if not more:
                    break
                data += more
            return data

    def open(self, compression: str | None = None) -> IO[bytes]:
        """Open it for reading. By default, its name tells how to decompress it."""
        if compression is None:
            compression = self.suffixes[1]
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
        openers: dict[str, Callable[..., Any]] = {
            ".gz": gzip.open,
            ".bz2": bz2.open,
            ".xz": lzma.open,
        }
        opener = openers.get(compression, open)
        return opener(self.path, "rb")


def matches(base: str, pattern: str) -> dict[str, str]:
    """Return the locations of the files that a path, a folder or a glob stands for.

    The keys are names that are the same on every machine.
    """
    location = join(base, pattern)
    if is_url(location):
        return _remote_matches(location)
    return _local_matches(base, os.path.expanduser(pattern), location)


def _local_matches(base: str, pattern: str, location: str) -> dict[str, str]:
    if os.path.isfile(location):
        return {pattern: location}
    names = glob.glob(pattern, root_dir=base, recursive=True)
    if os.path.isdir(location):
        folders = [pattern]
    else:
        folders = [name for name in names if _is_shown(os.path.basename(name))]
    for folder in folders:
        inside = glob.glob("**", root_dir=join(base, folder), recursive=True)
        names += [os.path.join(folder, name) for name in inside if _is_shown(name)]
    for name in names:
        path = join(base, name)
        if not os.path.exists(path):
            raise InputError(f"{path} is a link that leads nowhere. Fix or remove it.")
    return {n: join(base, n) for n in sorted(set(names)) if os.path.isfile(join(base, n))}


def _remote_matches(url: str) -> dict[str, str]:
    with _remote(url) as (system, path):
        is_http = "http" in system.protocol
        # Over HTTP, "?" begins a query, so only "*" makes a glob.
        is_glob = "*" in url.partition("?")[0] or (not is_http and glob.has_magic(path))
        is_http_folder = is_http and url.endswith("/")
        if is_glob:
            names = [name for name in system.glob(path) if system.isfile(name)]
        elif not is_http_folder and system.isfile(path):
            return {url: url}
        else:
            names = [n for n in system.find(path) if _is_shown(n.removeprefix(path.rstrip("/")))]
        return {name: system.unstrip_protocol(name) for name in sorted(names)}


def _is_shown(name: str) -> bool:
    """Return False for hidden files and markers, such as `.crc` and `_SUCCESS`."""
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
