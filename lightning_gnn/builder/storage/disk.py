"""The errors of a disk that is full or cannot be written."""

import errno
from pathlib import Path

from lightning_gnn.errors import InputError


def is_full(error: BaseException) -> bool:
    """Tell a full disk from a damaged source, where one copy both reads and writes."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cannot_build(root: Path, error: OSError) -> InputError:
    return InputError(f"Cannot build in {root}: {error}. Choose a writable root with room.")
