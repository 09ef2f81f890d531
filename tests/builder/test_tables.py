"""What a build holds, against the tables that it was made from."""

import datetime
import gzip
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_gnn as lg
from lightning_gnn.builder.options import Options
from tests.builder.graphs import LOOP, build, edge_list, splits_of
from tests.helpers import simple_spec, write_spec

ids = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=20, unique=True),
    st.lists(st.integers(2**63 - 3, 2**64 - 1), min_size=1, max_size=20, unique=True),
    st.lists(st.text("aé7 0'\",", max_size=4).map("<{}".format), min_size=1, unique=True),
)


@given(ids, st.data(), st.integers(1, 5), st.sampled_from(["hash", "range"]), st.booleans())
def test_a_build_equals_its_tables(nodes, data, partitions, partitioner, undirected):
    pairs = data.draw(st.lists(st.tuples(*[st.sampled_from(nodes)] * 2), max_size=40))
    kind = "str" if isinstance(nodes[0], str) else "uint64" if max(nodes) >= 2**63 else "int64"
    numbers = np.arange(len(nodes))
    with tempfile.TemporaryDirectory() as folder:
        graph = build(
            Path(folder),
            {"features": ["f"], "label": "f"},
            {"files": "edges.parquet", "features": ["row"], "undirected": undirected},
            {"partitions": partitions, "partitioner": partitioner},
            nodes_parquet={"id": pa.array(nodes, kind), "f": numbers},
            edges_parquet={
                "a": pa.array([a for a, _ in pairs], kind),
                "b": pa.array([str(b) for _, b in pairs], "str"),
                "row": np.arange(len(pairs)),
            },
        )
    internal = graph.internal_ids(nodes)
    assert graph.original_ids(internal).tolist() == nodes
    assert graph.node_features()["x"][internal, 0].tolist() == numbers.tolist()
    assert graph.labels()[internal].tolist() == numbers.tolist()
    expected = [(a, b, row) for row, (a, b) in enumerate(pairs)]
    expected += [(b, a, row) for a, b, row in expected if undirected and a != b]
    assert sorted(edge_list(graph)) == sorted(expected)
    assert graph.edge_features()["x"][:, 0].tolist() == [row for *_, row in edge_list(graph)]
    bounds = graph.partitions()
    assert (len(bounds), bounds[0], bounds[-1]) == (partitions + 1, 0, len(nodes))


def test_text_ids_stay_distinct(tmp_path):
    names = ["007", "7", "NA", "null", "#1", "Zoë", str(2**53), str(2**53 + 1)]
    graph = build(tmp_path, nodes_csv="\n".join(["id", *names]), edges_csv="a,b\n007,7\nNA,#1\n")
    assert graph.original_ids(graph.internal_ids(names)).tolist() == names
    assert sorted(edge_list(graph)) == [("007", "7", 0), ("NA", "#1", 1)]
    with pytest.raises(lg.InputError, match=r"1 id\(s\) are not nodes.*'07'"):
        graph.internal_ids(["7", "07"])


def test_the_order_of_rows_files_and_chunks_changes_nothing(tmp_path, monkeypatch):
    rows = [f"{i},{i / 3},c{i % 5}\n" for i in range(300)]
    pairs = [f"{i},{i * 7 % 300}\n" for i in range(300)]
    node = {"files": "n*.csv", "features": ["f"], "label": "y", "split": {"val": 0.2, "test": 0.1}}

    def variant(name, first, second, edges):
        files = {"n0_csv": ["id,f,y\n", *first], "n1_csv": ["id,f,y\n", *second]}
        files = {k: "".join(v) for k, v in {**files, "edges_csv": ["a,b\n", *edges]}.items()}
        graph = build(tmp_path / name, node, options={"partitions": 3}, **files)
        arrays = [path for path in graph.path.rglob("*.*") if path.suffix in (".npy", ".parquet")]
        return {p.relative_to(graph.path): p.read_bytes() for p in arrays if p.stem != "rows"}

    plain = variant("plain", rows, [], pairs)
    monkeypatch.setattr(Options, "chunk_bytes", 200)
    assert variant("mixed", rows[:99:-1], rows[:100], pairs[::-1]) == plain


def test_featureless_types_and_reverse_relations(tmp_path):
    edge = {
        "dst": {"type": "tag", "column": "b"},
        "reverse": "back",
        "features": ["f"],
        "weight": "f",
    }
    spec = simple_spec(edge=edge)
    spec["nodes"]["tag"] = None
    files = {"nodes_csv": "id\n1\n2\n3\n", "edges_csv": "a,b,f\n2,y,0.5\n1,x,2\n1,y,4\n"}
    graph = lg.build_dataset(write_spec(tmp_path, spec, **files), "root")
    assert graph.original_ids([0, 1], "tag").tolist() == ["x", "y"]
    assert edge_list(graph, "back") == [("x", 1, 1), ("y", 1, 2), ("y", 2, 0)]
    assert graph.edge_features("back")["x"].flatten().tolist() == [2, 4, 0.5]
    assert graph.edge_stores["n", "e", "tag"].weight.tolist() == [2, 4, 0.5]


def test_unknown_endpoints_can_be_dropped_or_created(tmp_path, caplog):
    files = {"nodes_csv": "id,f,y,s\n1,5,a,train\n2,6,b,val\n", "edges_csv": "a,b\n1,x\n2,1\n"}
    node = {"features": ["f"], "label": "y", "split": "s"}
    assert edge_list(build(tmp_path, node, {"unknown": "drop"}, **files)) == [(2, 1, 1)]
    assert "dropped 1 edge" in caplog.text
    graph = build(tmp_path, node, {"unknown": "create"}, **files)
    assert sorted(edge_list(graph)) == [("1", "x", 0), ("2", "1", 1)]
    assert graph.node_features()["x"].flatten().tolist() == [5, 6, 0]
    assert (graph.labels().tolist(), graph.split("train").tolist()) == ([0, 1, -1], [0])


def test_integer_features_are_exact_unless_a_cast_is_asked_for(tmp_path):
    big = 2**53 + 1
    files = {"nodes_csv": f"id,big,small,real,flag\n1,{big},3,0.5,True\n"}
    features = {"x": ["small", "real", "flag"], "code": ["big", "small"]}
    frame = build(tmp_path, {"features": features}, **files).node_features()
    assert (frame["x"].tolist(), frame["x"].dtype) == ([[3, 0.5, 1]], torch.float32)
    assert frame["code"].tolist() == [[big, 3]]
    assert build(tmp_path, {"features": ["big"]}, **files).node_features()["x"].tolist() == [[big]]
    with pytest.raises(lg.InputError, match=f"'big' has integers as large as {big}"):
        build(tmp_path, {"features": ["big", "real"]}, **files)
    cast = build(tmp_path, {"features": ["big", "real"], "dtype": "float64"}, **files)
    assert cast.node_features()["x"].tolist() == [[float(big), 0.5]]


NAN = float("nan")


@pytest.mark.parametrize(
    ("values", "kind", "classes", "expected"),
    [
        ([10, None, 2], None, (2, 10), [1, -1, 0]),
        (["10", "", "2"], None, (2, 10), [1, -1, 0]),
        (["b", "a", "1.5"], None, ("1.5", "a", "b"), [2, 1, 0]),
        ([True, False, None], None, ("false", "true"), [1, 0, -1]),
        ([1.0, NAN, 0.0], "class", (0, 1), [1, -1, 0]),
        (["2", "2.0", "1.0"], "class", (1, 2), [1, 1, 0]),
        ([0.5, None, 2.0], None, (), [0.5, NAN, 2]),
        (["0.5", "", "2"], None, (), [0.5, NAN, 2]),
        ([10, 3, 2], "regression", (), [10, 3, 2]),
        ([[0, 1], None, [1, 1]], None, (0, 1), [[0, 1], [NAN, NAN], [1, 1]]),
        ([["b", "a"], None, ["b"]], None, ("a", "b"), [[1, 1], [NAN, NAN], [0, 1]]),
        ([[5], [], [2, 5]], None, (2, 5), [[0, 1], [0, 0], [1, 1]]),
        ([[0.5, 1], [2, 3], None], None, (), [[0.5, 1], [2, 3], [NAN, NAN]]),
    ],
)
def test_labels(tmp_path, values, kind, classes, expected):
    label = {"column": "y", "kind": kind} if kind else "y"
    graph = build(tmp_path, {"label": label}, nodes_parquet={"id": [1, 2, 3], "y": values})
    assert graph.schema.label().classes == classes
    np.testing.assert_array_equal(graph.labels().numpy(), expected)


@pytest.mark.parametrize(
    ("cells", "warning"), [(("0.0", "1.0"), "only whole numbers"), (("-1", "0"), "-1 is a class")]
)
def test_a_doubtful_label_is_pointed_out(tmp_path, caplog, cells, warning):
    build(tmp_path, {"label": "y"}, nodes_csv="id,y\n1,{}\n2,{}\n".format(*cells))
    assert warning in caplog.text


def test_the_largest_integers_in_text(tmp_path):
    files = {"nodes_csv": f"id,p,q\n1,{2**63 - 1},{2**63}\n"}
    frame = build(tmp_path, {"features": {"p": "p", "q": "q"}}, **files).node_features()
    assert (frame["p"].item(), frame["q"].item()) == (2**63 - 1, 2**63)


def test_several_label_columns(tmp_path):
    graph = build(tmp_path, {"label": ["p", "q"]}, nodes_csv="id,p,q\n1,0,1\n2,1,1\n")
    assert (graph.schema.label().kind, graph.schema.label().classes) == ("multilabel", ("p", "q"))
    assert graph.labels().tolist() == [[0, 1], [1, 1]]


def test_hash_splits_are_stable_and_skip_the_unlabelled(tmp_path):
    def split(count, rule, **options):
        table = {"id": np.arange(count), "y": [None if i % 10 == 0 else 1 for i in range(count)]}
        node = {"label": "y", "split": rule}
        return splits_of(build(tmp_path, node, options=options, nodes_parquet=table))

    rule = {"val": 0.1, "test": 0.2}
    small, large = split(2000, rule), split(4000, rule, partitions=4)
    assert all(part <= grown for part, grown in zip(small, large))
    assert [len(part) / 3600 for part in large] == pytest.approx([0.7, 0.1, 0.2], abs=0.02)
    assert set.union(*large) == {i for i in range(4000) if i % 10}
    assert [len(part) for part in split(100, {"val": 7, "test": 9})] == [74, 7, 9]


@pytest.mark.parametrize(
    "spell", [int, str, lambda day: datetime.date(2024, 1, day), "2024-01-{:02}".format]
)
def test_time_splits_hold_out_the_latest(tmp_path, spell):
    node = {"time": "t", "split": {"val": 0.2, "test": 1, "by": "time"}}
    table = {"id": [1, 2, 3, 4, 5], "t": [spell(day) for day in (20, 3, 1, 10, 2)]}
    assert splits_of(build(tmp_path, node, nodes_parquet=table)) == [{2, 3, 5}, {4}, {1}]


@pytest.mark.parametrize(
    "content",
    [
        "id\tf\n1\t0.5\n2\t3\n",
        "id;f\r\n1;0.5\r\n\r\n2;3\r\n",
        '\ufeff"id","f"\n"1","0.5"\n2,3',
        "\n\nid , f\n 1, 0.5\n2 ,+3\n",
        'id,note,f\n1,"two\nlines; and, more",5e-1\n2,,3\n',
    ],
)
def test_text_files_as_people_save_them(tmp_path, content):
    graph = build(tmp_path, {"features": ["f"]}, nodes_csv=content)
    assert graph.original_ids([0, 1]).tolist() == [1, 2]
    assert graph.node_features()["x"].tolist() == [[0.5], [3]]


def test_compressed_and_headerless_files(tmp_path):
    (tmp_path / "n.tsv.gz").write_bytes(gzip.compress(b"1\t4\n2\t5\n"))
    graph = build(tmp_path, {"files": "n.tsv.gz", "columns": ["id", "f"], "features": "f"})
    assert graph.node_features()["x"].tolist() == [[4], [5]]


def test_names_stay_text(tmp_path):
    odd = '../\'; DROP "x" [*]'
    (tmp_path / "a [1]*.csv").write_text("id,'; --\n1,2\n")
    spec = simple_spec({"files": "a [1]*.csv", "features": {odd: ["'; --"]}})
    spec["edges"][odd] = spec["edges"].pop("e")
    graph = lg.build_dataset(write_spec(tmp_path, spec, edges_csv=LOOP), "root")
    assert (graph.node_features()[odd].tolist(), graph.num_edges(odd)) == ([[2]], 1)


@pytest.mark.parametrize(
    ("node", "edge", "files", "message"),
    [
        ({"files": "gone.csv"}, {}, {}, r"nodes.n.files: no file matches 'gone.csv'"),
        ({"files": "graph.yaml"}, {}, {}, "the format of .*graph.yaml is unknown"),
        ({"featurs": ["f"]}, {}, {}, "nodes.n: unknown key 'featurs'. Did you mean 'features'"),
        ({"id": "ids"}, {}, {}, "nodes.csv has no column 'ids'. Did you mean 'id'"),
        ({"id": None}, {}, {}, "nodes.n.id is missing"),
        ({"columns": ["id", "f"]}, {}, {}, "has a header"),
        ({"split": {"val": 0.6, "test": 0.5}}, {}, {}, "add up to less than 1"),
        ({"split": {"val": 1, "test": 1}}, {}, {}, "empty training split"),
        ({"split": "f"}, {}, {}, r"'f' has 2 row\(s\) with an unknown split.*row 1 .*'5'"),
        ({}, {"src": {"type": "m", "column": "a"}}, {}, "edges.e.src.type: 'm' is unknown"),
        ({}, {"reverse": "e"}, {}, "'e' is taken"),
        (
            {},
            {},
            {"nodes_csv": "id,f\n1,1\n,2\n,3\n"},
            r"2 row\(s\) with a null id.*row 2 of .*nodes.csv",
        ),
        ({}, {}, {"nodes_csv": "id\n1\n2\n2\n1\n"}, r"2 row\(s\) with a duplicate id.*row 3 .*2"),
        ({}, {}, {"nodes_csv": "id,f\n1,1\n2,2,2\n"}, "line 3 of .*nodes.csv has 3 cell"),
        ({}, {}, {"nodes_parquet": b"PAR1 cut"}, "cannot read .*nodes.parquet"),
        ({}, {}, {"nodes_parquet": {"id": [True]}}, "the id column 'id' has the type bool"),
        (
            {},
            {},
            {"edges_csv": "a,b\n1,2\n1,9\n2,01\n"},
            r"'b' has 2 row\(s\) with an unknown endpoint.*row 2 .*'9'",
        ),
        ({}, {}, {"edges_csv": "a,b\n1,\n"}, "edges.e: column 'b' has 1 .* a null id"),
        (
            {"features": ["f"]},
            {},
            {"nodes_csv": "id,f\n1,nan\n2,\n3,1\n"},
            r"'f' has 2 row\(s\) with a missing, NaN",
        ),
        (
            {"features": ["f"]},
            {},
            {"nodes_csv": "id;f\n1;2\n2;1:5\n"},
            "not a number.*row 2 .*'1:5'",
        ),
        ({"features": ["f"]}, {}, {"nodes_csv": "id,f\n1,1e99\n"}, "overflow float32"),
        (
            {"features": ["f"]},
            {},
            {"nodes_parquet": {"id": [1, 2, 3], "f": [[1], [1, 2], [3, 4]]}},
            r"1 row\(s\) with a ragged list.*row 1 .*\[1\]",
        ),
        ({"label": "f"}, {}, {"nodes_csv": "id,f\n1,1\n2,NA\n"}, "'NA' among numbers"),
        ({"label": "f"}, {}, {"nodes_csv": "id,f\n1,0.5\n2,1.7\n3,2.1x\n"}, "'2.1x' among numbers"),
        ({"label": "f"}, {}, {"nodes_csv": "id,f\n1,1e39\n"}, "overflow float32"),
        ({"label": "f"}, {}, {"nodes_parquet": {"id": [1], "f": [b"\xff"]}}, "has the type binary"),
        ({}, {}, {"nodes_parquet": {"id": [[1], None]}}, "a null id"),
        ({}, {}, {"edges_csv": 'a,b,t\n1,2,ok\n1,2,"oh\n2,1,no\n'}, "line 3 of .* opens a quote"),
        ({}, {}, {"nodes_csv": 'id,t,f\n1,"a,1\n2,b,2\n3,"c,3'}, "line 2 of .* opens a quote"),
        ({"time": "f"}, {}, {"nodes_csv": "id,f\n1,01/02/2024\n"}, "is ambiguous"),
        ({"time": "f"}, {}, {"nodes_csv": "id,f\n1,31.02.2024\n"}, "unreadable time"),
    ],
)
def test_bad_input(tmp_path, node, edge, files, message):
    with pytest.raises(lg.InputError, match=message):
        build(tmp_path, node, edge, **{"nodes_csv": "id,f\n1,5\n2,6\n", **files})


def test_a_repeated_spec_key_is_an_error(tmp_path):
    (tmp_path / "graph.yaml").write_text("nodes:\n  n: {}\n  n: {}\n")
    with pytest.raises(lg.InputError, match="duplicate key 'n'"):
        lg.build_dataset(tmp_path, "root")
