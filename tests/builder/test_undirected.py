"""`undirected` gives each direction once, however the table lists it, and loses no row."""

import json
from collections import Counter

import numpy as np
import pytest

import lightning_gnn as lg
from lightning_gnn.builder.options import Options
from tests.builder.graphs import build, edge_list
from tests.builder.test_layouts import node_splits, ogb, write

NODES = "id\n" + "".join(f"{i}\n" for i in range(6))
UNDIRECTED = {"undirected": True}
BOTH_WAYS = "a,b\n0,1\n1,0\n1,2\n2,1\n"


def pairs_of(graph):
    return sorted(edge[:2] for edge in edge_list(graph))


@pytest.mark.parametrize("seed", range(6))
def test_a_pair_has_as_many_edges_as_its_fuller_direction(tmp_path, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(Options, "chunk_bytes", 200)
    rng = np.random.default_rng(seed)
    rows = [tuple(row) for row in rng.integers([6, 6, 1 + seed % 3], size=(70, 3)).tolist()]
    text = "a,b,f\n" + "".join(f"{a},{b},{f}\n" for a, b, f in rows)
    edge = {**UNDIRECTED, "features": ["f"]} if seed % 3 else UNDIRECTED
    graph = build(tmp_path, None, edge, {"partitions": 2}, nodes_csv=NODES, edges_csv=text)

    edges = edge_list(graph)
    expected = Counter(rows) | Counter((b, a, f) for a, b, f in rows)
    assert Counter((a, b, rows[row][2]) for a, b, row in edges) == expected
    assert {(a, b, row) for row, (a, b, _) in enumerate(rows)} <= set(edges)
    if seed % 3:
        assert graph.edge_features()["x"][:, 0].tolist() == [rows[row][2] for *_, row in edges]
    out_degree = graph.edge_stores[graph.schema.relation()].out_degree[graph.internal_ids(range(6))]
    assert out_degree.tolist() == np.bincount([a for a, *_ in edges], minlength=6).tolist()


@pytest.mark.parametrize(
    ("key", "same", "other"),
    [
        ("features", "1.5", "2.5"),
        ("label", "", "0.5"),
        ("time", "3", "4"),
        ("weight", "1", "2"),
        ("split", "train", "test"),
    ],
)
def test_directions_that_differ_are_both_kept_with_a_warning(tmp_path, caplog, key, same, other):
    text = f"a,b,v\n0,1,{same}\n1,0,{same}\n2,3,{same}\n3,2,{other}\n"
    graph = build(tmp_path, None, {**UNDIRECTED, key: "v"}, nodes_csv=NODES, edges_csv=text)
    expected = [(0, 1, 0), (1, 0, 1), (2, 3, 2), (2, 3, 3), (3, 2, 2), (3, 2, 3)]
    assert sorted(edge_list(graph)) == expected
    assert "1 pair(s)" in caplog.text and "rows 3 and 4" in caplog.text
    assert "remove `undirected`" in caplog.text


def test_each_pair_is_one_seed(tmp_path, caplog):
    text = "a,b,s\n0,1,train\n1,0,train\n1,2,train\n3,4,test\n4,3,test\n"
    graph = build(tmp_path, None, {**UNDIRECTED, "split": "s"}, nodes_csv=NODES, edges_csv=text)
    data = lg.GraphDataModule(graph, lg.LinkTask())
    assert (graph.num_edges(), data.num_seeds("train"), data.num_seeds("test")) == (6, 2, 1)
    assert "WARNING" not in caplog.text


def test_a_reverse_that_is_a_copy_is_pointed_out(tmp_path, caplog):
    build(tmp_path, None, {"reverse": "back"}, nodes_csv=NODES, edges_csv="a,b\n0,1\n1,2\n2,0\n")
    assert "is a copy" not in caplog.text
    build(tmp_path, None, {"reverse": "back"}, nodes_csv=NODES, edges_csv=BOTH_WAYS)
    assert "its reverse 'back' is a copy" in caplog.text


def test_an_ogb_set_that_lists_both_directions():
    pairs = [(0, 1), (1, 0), (3, 2)]
    files = ogb(node_splits("sales_ranking", [0, 3], [1], [2]), edge=pairs)
    assert pairs_of(lg.build_dataset(write("products", files))) == sorted([*pairs, (2, 3)])


def test_only_a_corrected_build_has_a_new_fingerprint(tmp_path):
    """The two digests are those that release 0.1.0 gives."""
    once = build(tmp_path, None, UNDIRECTED, nodes_csv=NODES, edges_csv="a,b\n0,1\n1,2\n")
    assert once.fingerprint.startswith("e6c7297555417e60")
    twice = build(tmp_path, None, UNDIRECTED, nodes_csv=NODES, edges_csv=BOTH_WAYS)
    assert twice.manifest["content_hash"].startswith("718157b61d3af89d")
    assert twice.fingerprint != twice.manifest["content_hash"]
    rewritten = build(tmp_path, None, UNDIRECTED, nodes_csv=NODES, edges_csv=BOTH_WAYS)
    assert rewritten.path == twice.path


def test_a_doubled_build_of_the_release_is_kept_with_a_warning(tmp_path, caplog):
    doubled = "a,b\n0,1\n0,1\n1,2\n1,2\n"  # which is stored as the release stored BOTH_WAYS
    path = build(tmp_path, None, UNDIRECTED, nodes_csv=NODES, edges_csv=doubled).path
    assert "force=true" not in caplog.text
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["content_hash"]
    (path / "manifest.json").write_text(json.dumps(manifest))
    assert lg.build_dataset(tmp_path / "graph.yaml", tmp_path / "root").path == path
    assert "force=true" in caplog.text
