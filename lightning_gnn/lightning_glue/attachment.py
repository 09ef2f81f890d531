"""Which Trainer a DataModule belongs to."""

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
