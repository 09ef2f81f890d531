import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_gnn as lg
from lightning_gnn.graph.storage import Build
from tests.helpers import heterogeneous, homogeneous, shop_spec

PAIR = torch.tensor([[0, 1], [1, 2]])


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1)), max_size=400))
def test_from_tensors_keeps_the_callers_edges(pairs):
    edge_index = torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).T
    graph = lg.Graph.from_tensors(edge_index, num_nodes=10)
    assert torch.equal(torch.stack(graph.find_edges(range(len(pairs)))), edge_index)
    every = [(a, b) for a in range(10) for b in range(10)]
    assert graph.has_edges(*zip(*every)).tolist() == [pair in pairs for pair in every]


def test_a_hub_is_sorted_too():
    src = torch.randperm(500)
    graph = lg.Graph.from_tensors(torch.stack([src, torch.zeros_like(src)]))
    assert graph.has_edges(src, [0] * 500).all()
    assert torch.equal(graph.find_edges(range(500))[0], src)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_nodes": 2}, r"Destinations in edge_index.*1 id\(s\) out of range, for example 2"),
        ({"train": [0, 7, -1]}, r"train of node type.*2 id\(s\) out of range, for example 7"),
        ({"train": [0, 1, 1]}, "mask as booleans"),
        ({"train": [0.5]}, "must be integers"),
        ({"train": torch.ones(2, dtype=torch.bool)}, "the mask has shape"),
        ({"x": torch.tensor([[0.0], [torch.nan], [1]])}, r"NaN.* 1 row\(s\), for example row 1"),
        ({"x": torch.zeros(3, 1), "y": torch.zeros(4)}, "needs 3 rows"),
        ({"x": [[1], [2, 3], [4]]}, "must be a tensor of numbers"),
        ({"edge_features": torch.zeros(5, 1)}, "needs 2 rows"),
        ({"edge_index": torch.zeros(5, 2).long()}, r"Give it as \[2, edges\]"),
        ({"edge_index": {"e": PAIR}}, "source type, relation"),
        ({"edge_index": {("a", "r", "b"): PAIR}, "x": torch.zeros(3)}, "must be a dict"),
        ({"edge_index": {("ab", "r", "c"): PAIR}, "x": {"abb": [0]}}, "Did you mean 'ab'"),
    ],
)
def test_bad_tensors(arguments, message):
    with pytest.raises(lg.InputError, match=message):
        lg.Graph.from_tensors(**{"edge_index": PAIR, **arguments})


@pytest.mark.parametrize(
    ("y", "kind", "size"),
    [
        ([0, 4, -1], "class", 5),
        ([[0], [1], [1]], "class", 2),
        ([[0, 1], [1, 1], [0, 0]], "multilabel", 2),
        ([0.5, 1, 2], "regression", 1),
        ([[0.5, 1], [2, 3], [4, 5]], "regression", 2),
    ],
)
def test_label_kinds(y, kind, size):
    schema = lg.Graph.from_tensors(PAIR, y=y).schema
    assert (schema.label().kind, schema.num_classes()) == (kind, size)


def test_masks_are_splits():
    assert lg.Graph.from_tensors(PAIR, val=[True, False, True]).split("val").tolist() == [0, 2]


def test_the_type_is_needed_only_where_there_are_several():
    graph = heterogeneous()
    assert (graph.num_nodes("tag"), graph.num_edges("cites")) == (7, 300)
    with pytest.raises(lg.InputError, match="Name a node type"):
        graph.num_nodes()
    with pytest.raises(lg.InputError, match="Did you mean 'cites'"):
        graph.num_edges("cite")
    assert lg.Schema.from_dict(graph.schema.to_dict()) == graph.schema


def test_the_fingerprint_follows_the_contents():
    assert homogeneous().fingerprint == pickle.loads(pickle.dumps(homogeneous())).fingerprint
    assert homogeneous().fingerprint != homogeneous(x=torch.zeros(200, 6)).fingerprint


def test_editing_features_leaves_the_dataset_alone(tmp_path):
    graph = lg.build_dataset(shop_spec(tmp_path), "root")
    graph.node_features("n")["x"].fill_(-1)
    assert lg.Graph.open("root").node_features("n")["x"].min() == 0
    Build(graph.path).verify()


def test_damage_is_named(tmp_path):
    path = lg.build_dataset(shop_spec(tmp_path), "root").path
    indices = path / "edges/0/indices.npy"
    whole = indices.read_bytes()
    indices.write_bytes(whole[:-4] + b"\xff" * 4)
    with pytest.raises(lg.InputError, match="indices.npy does not match its checksum"):
        Build(path).verify()
    indices.write_bytes(whole[:-4])
    with pytest.raises(lg.InputError, match=f"indices.npy has {len(whole) - 4} bytes"):
        lg.Graph.open("root")
    indices.write_bytes(whole.replace(np.dtype(np.int32).str.encode(), b"|O8"))
    with pytest.raises(lg.InputError, match="indices.npy is damaged"):
        lg.Graph.open("root")
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps({**manifest, "version": 99}))
    with pytest.raises(lg.InputError, match="format version 99"):
        lg.Graph.open("root")
