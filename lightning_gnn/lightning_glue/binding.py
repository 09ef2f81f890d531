"""Telling a model's modules of the graph and the run."""

import weakref

import lightning as L
from torch import nn

from lightning_gnn.graph.compatibility import SchemaBound
from lightning_gnn.graph.graph import Graph
from lightning_gnn.private_apis import live_callbacks


class TrainerBound:
    """A module that takes part in a run."""

    def attach(self, trainer: L.Trainer, graph: Graph | None) -> None:
        """Collective. Prepare for a run of `trainer` on `graph`."""
        raise NotImplementedError


class ModuleBinder(L.Callback):
    """Binds the modules that exist in the DataModule's `setup`, and at the start of a fit those
    that the model has made since, in its own `setup` or in `configure_model`.
    """

    def __init__(self, trainer: L.Trainer, graph: Graph) -> None:
        self._graph = graph
        self._done: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        callbacks = live_callbacks(trainer)
        callbacks[:] = [self, *(each for each in callbacks if not isinstance(each, ModuleBinder))]

    def bind(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for module in pl_module.modules():
            if module in self._done:
                continue
            self._done.add(module)
            if isinstance(module, SchemaBound):
                module.bind(self._graph.schema)
            if isinstance(module, TrainerBound):
                module.attach(trainer, self._graph)

    on_fit_start = bind
