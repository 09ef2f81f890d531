"""Keeping the module paths that earlier releases wrote into pickles and checkpoints.

A pickle names a class by its module, and so does torch's allow-list for `weights_only`. So a
released class that has moved still reports its old module, and that module can still be imported.
"""

import sys
from types import ModuleType
from typing import Any

from lightning_gnn.builder.dataset import build_dataset
from lightning_gnn.builder.plugins import Partitioner, Splitter
from lightning_gnn.graph.csr import CSR
from lightning_gnn.graph.shard import LocalReader
from lightning_gnn.placement.placement import Placement

_EXPORTED: dict[str, list[Any]] = {
    "lightning_gnn.build": [],
    "lightning_gnn.build.dataset": [build_dataset],
    "lightning_gnn.build.plugins": [Partitioner, Splitter],
    "lightning_gnn.loading.placement": [Placement],
}
# These were never exported, but are inside a pickled `Graph.from_tensors`.
_RENAMED: dict[str, dict[str, Any]] = {
    "lightning_gnn.graph.lists": {"Lists": CSR},
    "lightning_gnn.graph.part": {"Whole": LocalReader},
}


def register() -> None:
    """Make the old modules importable. Importing the package does this."""
    for path, members in _EXPORTED.items():
        for member in members:
            home = sys.modules[member.__module__]
            sys.modules[path] = home
            member.__module__ = path
        sys.modules.setdefault(path, ModuleType(path))
    for path, renamed in _RENAMED.items():
        module = ModuleType(path)
        vars(module).update(renamed)
        sys.modules[path] = module
    for path in (*_EXPORTED, *_RENAMED):
        parent, _, name = path.rpartition(".")
        setattr(sys.modules[parent], name, sys.modules[path])
