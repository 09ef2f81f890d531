"""Unpacking a zip file within its folder and within limits."""

import shutil
import zipfile
from pathlib import Path, PurePosixPath

from lightning_gnn.builder import limits
from lightning_gnn.builder.sources.files import READ_ERRORS
from lightning_gnn.errors import InputError, is_full, size_text

_ALWAYS_ALLOWED = 10**9  # bytes
# zipfile also raises these, for methods that it lacks, passwords and damaged names.
_ERRORS = (*READ_ERRORS, NotImplementedError, RuntimeError, UnicodeError, ValueError)


def unpack(path: Path, folder: Path) -> None:
    """Unpack into a new folder. Every entry becomes a plain file, so none can act as a link."""
    folder.mkdir(parents=True)
    entry = None
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            _check(path, entries, folder)
            files = [each for each in entries if not each.filename.endswith("/")]
            for entry in files:
                target = folder / entry.filename
                target.parent.mkdir(parents=True, exist_ok=True)
                # zipfile stops at the size that the entry declares, and checks its CRC.
                with archive.open(entry) as source, target.open("wb") as out:
                    shutil.copyfileobj(source, out, 1 << 20)
    except InputError:
        raise
    except _ERRORS as error:
        if is_full(error):
            raise
        where = f" at the entry {entry.filename!r}" if entry else ""
        raise InputError(f"Cannot unpack {path}{where}: {error}. Download it again.") from None


def _check(path: Path, entries: list[zipfile.ZipInfo], folder: Path) -> None:
    for entry in entries:
        name = PurePosixPath(entry.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise InputError(f"{path} has the entry {entry.filename!r}, which leaves its folder.")
    size = sum(entry.file_size for entry in entries)
    most = _ALWAYS_ALLOWED + limits.ARCHIVE_RATIO * path.stat().st_size
    if size > most or len(entries) > limits.ARCHIVE_ENTRIES:
        raise InputError(
            f"{path} would unpack to {size_text(size)} in {len(entries):,} entries, over the "
            f"limit of {size_text(most)} and {limits.ARCHIVE_ENTRIES:,}. Unpack it yourself."
        )
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(
            f"{path} would unpack to {size_text(size)}, with {size_text(free)} free in {folder}. "
            "Choose a root with room."
        )
