"""Costs that must not grow with the number of relations."""

import os
import sys

import numpy as np
import pytest

import lightning_gnn as lg
from lightning_gnn.graph import reverses
from lightning_gnn.graph.file_maps import map_file


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_map_holds_no_descriptor_and_ends_with_its_last_view(tmp_path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    path = tmp_path / "bytes"
    path.write_bytes(b"abc")
    view = map_file(path)[1:]
    view[0] = 0
    open_files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert is_mapped() and str(path) not in open_files and path.read_bytes() == b"abc"
    del view
    assert not is_mapped()


@pytest.mark.parametrize("probes", [4, 4096])  # fewer than a relation's edges, and more
def test_reverses_are_found_with_one_probe_of_each_relation(probes, monkeypatch):
    rng = np.random.default_rng(0)
    edges = {("a", f"r{i}", "b"): rng.integers([[90], [70]], size=(2, 50)) for i in range(4)}
    edges["b", "mirror", "a"] = edges["a", "r1", "b"][::-1, 2:]
    edges["b", "rev_r2", "a"] = edges["b", "empty", "a"] = np.zeros((2, 0), int)
    edges["b", "unrelated", "a"] = rng.integers(70, size=(2, 50))
    probed, probe = [], reverses._probe
    monkeypatch.setattr(reverses, "_PROBES", probes)
    monkeypatch.setattr(reverses, "_probe", lambda store: probed.append(1) or probe(store))
    finder = reverses.ReverseFinder(lg.Graph.from_tensors(edges))
    found = {(r[1], other[1]) for r in edges for other in finder.of(r)}
    assert found == {("r1", "mirror"), ("mirror", "r1"), ("r2", "rev_r2"), ("rev_r2", "r2")}
    assert len(probed) == len(edges)
