"""Every export is in the API reference, with a docstring whose example runs."""

import doctest
import inspect
import re

import lightning as L
import numpy as np
import pytest
import torch

import lightning_gnn as lg
from tests.helpers import REPO, random_edges

EXPORTS = {name: getattr(lg, name) for name in lg.__all__ if name != "nn"}
EXPORTS |= {f"nn.{name}": getattr(lg.nn, name) for name in lg.nn.__all__}
ENTRY = r"^\.\. auto\w+:: lightning_gnn\.(\S+)\n(?:   :members:((?: .*\n)+))?"
SHOWN = dict(re.findall(ENTRY, (REPO / "docs/api.md").read_text(), re.M))


def test_the_reference_shows_what_is_exported():
    assert SHOWN.keys() == EXPORTS.keys()


@pytest.mark.parametrize("name", EXPORTS)
def test_what_it_shows_is_documented(name):
    export = EXPORTS[name]
    for member in re.findall(r"\w+", SHOWN[name]):
        value = inspect.getattr_static(export, member)
        assert getattr(export, member).__doc__, member
        if inspect.isfunction(value) and len(inspect.signature(value).parameters) > 1:
            assert "Args:" in value.__doc__, member
    assert "Example:" in export.__doc__


@pytest.mark.parametrize("name", EXPORTS)
def test_its_example_runs(name):
    ids = torch.arange(100)
    graph = lg.Graph.from_tensors(
        random_edges(100, 100, 600, torch.Generator().manual_seed(0)),
        x=torch.randn(100, 8),
        y=ids % 3,
        **dict(zip(("train", "val", "test"), ids.split([60, 20, 20]))),
    )
    data = lg.GraphDataModule(graph, sampler=lg.NeighborSampler([3, 2]), batch_size=16)
    names = {"lg": lg, "L": L, "np": np, "torch": torch, "graph": graph, "data": data}
    example = doctest.DocTestParser().get_doctest(EXPORTS[name].__doc__, names, name, None, 0)
    result = doctest.DocTestRunner().run(example, clear_globs=False)
    assert result.attempted and not result.failed
    for value in example.globs.values():  # an example that only defines a sampler has not run it
        if inspect.isclass(value) and issubclass(value, lg.Sampler):
            loader = lg.GraphDataModule(graph, sampler=value()).train_dataloader()
            assert len(next(iter(loader)).input_ids) > 60
