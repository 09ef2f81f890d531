"""Telling a project that imports `pytorch_lightning` why that fails."""

import sys
import warnings
from typing import Any

from lightning_gnn.errors import InputError

OLD_IMPORTS = (
    "lightning_gnn is built on the package `lightning`, whose classes `pytorch_lightning` does not "
    "recognise. Replace `import pytorch_lightning as pl` by `import lightning.pytorch as pl`, for "
    "the Trainer, the module and the callbacks."
)


def check_trainer(trainer: Any) -> None:
    if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__):
        raise InputError(f"This Trainer is from pytorch_lightning. {OLD_IMPORTS}")


def warn_of_old_imports() -> None:
    """Its Trainer refuses a ready module before any code of ours runs, and gives no cause."""
    if "pytorch_lightning" in sys.modules:
        warnings.warn(f"pytorch_lightning has been imported. {OLD_IMPORTS}", stacklevel=2)
