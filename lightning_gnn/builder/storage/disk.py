"""The error for a root that cannot be written."""

from pathlib import Path

from lightning_gnn.errors import InputError


def cannot_build(root: Path, error: OSError) -> InputError:
    return InputError(f"Cannot build in {root}: {error}. Choose a writable root with room.")
