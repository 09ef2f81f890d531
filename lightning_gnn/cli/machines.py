"""What a command must do differently on several machines."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import lightning as L

from lightning_gnn.datamodule import GraphDataModule
from lightning_gnn.distributed.world import World
from lightning_gnn.errors import InputError


class _NoModel(L.LightningModule):
    """Enough for a Trainer to reach the DataModule's `setup`."""

    def training_step(self, *_: Any) -> None:
        raise AssertionError("setup has raised")

    test_step = predict_step = training_step

    def configure_optimizers(self) -> None:
        return None


def fail_together(trainer: L.Trainer, data: GraphDataModule, error: InputError) -> NoReturn:
    """A machine that has no dataset joins the run all the same, so that the others learn why."""
    data.fail_in_setup(error)
    trainer.fit(_NoModel(), data)
    raise error


@contextmanager
def on_every_machine(path: str | None) -> Iterator[str | None]:
    """Collective. A file that rank 0 has written, where machines may share no disk."""
    world = World.current()
    if not path or all(world.gather(Path(path).is_file())):
        yield path
        return
    data = world.broadcast(None if world.rank else Path(path).read_bytes())
    with tempfile.NamedTemporaryFile(suffix=Path(path).suffix) as copy:
        copy.write(data or b"")
        copy.flush()
        yield copy.name
