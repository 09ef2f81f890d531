"""Writing a file so that a kill or a full disk leaves the old one whole."""

import io
import os
from pathlib import Path
from typing import Any

import lightning as L
import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_gnn.errors import writing_to


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Write beside `path`, which is on its file system, and rename."""
    draft = path.with_name(f".{path.name}.draft")  # the next save replaces a killed one's
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class RenamingCheckpointIO(TorchCheckpointIO):
    """Lightning writes into the temporary folder and moves the file from there. Between two file
    systems that is a copy, which first empties the last checkpoint.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        file_system, local_path = url_to_fs(str(path))
        if storage_options is not None or not isinstance(file_system, LocalFileSystem):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        content = io.BytesIO()  # on a file, torch would report a full disk as a wrong position
        torch.save(checkpoint, content)
        write_whole(Path(local_path), content.getbuffer())


def save_by_renaming(trainer: L.Trainer) -> None:
    """Make the Trainer save its checkpoints safely, unless the user has chosen a plugin."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = RenamingCheckpointIO()
