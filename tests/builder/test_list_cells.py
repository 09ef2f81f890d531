"""A list in one cell of text gives what the same list gives in Parquet."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lightning_gnn as lg
from lightning_gnn.builder.options import Options
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.list_cells import choose_notation, split_cells, survey
from tests.builder.graphs import build

NAN = float("nan")


def table(cells, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "v"), *enumerate(cells, 1)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("form", "entry"),
    [
        ("[{}, {}, {}]", "v"),
        ("{{{},{},{}}}", "v"),
        ("({}, {}, {})", "v"),
        ("[ {}  {}\n {} ]", "v"),
        ("[np.float64({}), np.float64({}), np.float64({})]", "v"),
        ('["{}","{}","{}"]', "v"),
        ("{};{};{}", "v"),
        ("{},{},{}", "v"),
        ("{} {} {}", {"column": "v", "separator": " "}),
        ("{}|{}|{}|", {"column": "v", "separator": "|"}),
    ],
)
def test_vectors(tmp_path, form, entry):
    rows = [[0.5, -1.5, 2], [3, 4.25, 2**-20]]
    cells = [form.format(*row) for row in rows]
    graph = build(tmp_path, {"features": [entry]}, nodes_csv=table(cells))
    assert graph.node_features()["x"].tolist() == rows


def test_vectors_in_a_column_of_text_in_parquet_and_on_edges(tmp_path):
    edge = {"files": "e.parquet", "features": [{"column": "v", "fill": 9}]}
    edges = {"a": [1, 1], "b": [1, 1], "v": ["[1, None]", None]}
    graph = build(tmp_path, None, edge, nodes_csv="id\n1\n", e_parquet=edges)
    assert graph.edge_features()["x"].tolist() == [[1, 9], [9, 9]]


def test_vectors_with_decimal_commas(tmp_path):
    node = {"features": ["v"], "decimal": ","}
    graph = build(tmp_path, node, nodes_csv=table(["0,5;1,5", "2;3"], "\t"))
    assert graph.node_features()["x"].tolist() == [[0.5, 1.5], [2, 3]]


SETS = [[1, 1, 0], [0, 0, 1], [NAN] * 3, [0, 1, 0]]


@pytest.mark.parametrize(
    ("cells", "keys", "classes", "expected"),
    [
        (["['a', 'b, c']", '["d\'s"]', "", "['b, c']"], {}, ("a", "b, c", "d's"), SETS),
        (['{a,"b c"}', "{d}", "", '{"b c"}'], {}, ("a", "b c", "d"), SETS),
        (["1;2", "10", "", "2"], {}, (1, 2, 10), SETS),
        (["1,2", "10", "", "2"], {"separator": ","}, (1, 2, 10), SETS),
        (["1,2", "10", "", "2"], {"kind": "multilabel"}, (1, 2, 10), SETS),
        (["a | b", "c", "", "b"], {"separator": "|"}, ("a", "b", "c"), SETS),
        (["[1, 1, 0]", "[0, 0, 1]", "", "[0, 1, 0]"], {}, (0, 1, 2), SETS),
        (["[1, nan]", "[0, 1]"], {}, (0, 1), [[1, NAN], [0, 1]]),
        (["[ True False]", "[ True  True]"], {}, (0, 1), [[1, 0], [1, 1]]),
        (["[]", "[a, b]"], {}, ("a", "b"), [[0, 0], [1, 1]]),
        (["0.5;1.5", "2;3"], {}, (), [[0.5, 1.5], [2, 3]]),
        (["1,2", "4"], {"kind": "class"}, ("1,2", "4"), [0, 1]),
        (["1,2", "4"], {"kind": "regression"}, (), [1.2, 4]),
        (["1,05", "4"], {}, (), [1.05, 4]),
        (["1,000-5,000", "5,000+"], {}, ("1,000-5,000", "5,000+"), [0, 1]),
        (["[deleted]", "[kept]"], {}, ("[deleted]", "[kept]"), [0, 1]),
        (["(0, 5]", "(5, 9]"], {}, ("(0, 5]", "(5, 9]"), [0, 1]),
        (["Korea, North", "Korea, South"], {}, ("Korea, North", "Korea, South"), [0, 1]),
    ],
)
def test_labels(tmp_path, monkeypatch, cells, keys, classes, expected):
    monkeypatch.setattr(Options, "chunk_bytes", 4)  # no part shows what the whole column is
    rows = table(cells, "\t").splitlines(keepends=True)
    files = {"n0_tsv": "".join(rows[:2]), "n1_tsv": "".join([rows[0], *rows[2:]])}
    graph = build(tmp_path, {"files": "n?.tsv", "label": {"column": "v", **keys}}, **files)
    assert graph.schema.label().classes == classes
    np.testing.assert_allclose(graph.labels().numpy(), expected, rtol=1e-6)


def test_a_label_with_a_stated_decimal_comma(tmp_path):
    graph = build(tmp_path, {"label": "v", "decimal": ","}, nodes_csv=table(["1,5", "4"]))
    assert graph.labels().tolist() == [1.5, 4]


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["a|b", "b", ""], {"separator": "|"}, [[1, 1, 0], [0, 1, 0], [0, 0, 1]]),
        (["['a', 'b']", "[]"], {}, [[1, 1, 0], [0, 0, 0]]),
        (["[0, 5]", "[5, 9]"], {"separator": False}, [[1, 0, 0], [0, 1, 0]]),
    ],
)
def test_categories(tmp_path, cells, keys, expected):
    feature = {"column": "v", "categorical": True, "fill": "z", **keys}
    graph = build(tmp_path, {"features": [feature]}, nodes_csv=table(cells))
    assert graph.node_features()["x"].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "feature", "warning"),
    [
        (["a|b", "a", "b"], {"column": "v", "categorical": True}, 'separator: "|"'),
        (["0,1", "1,0"], "v", "'0,1' in column 'v'"),
    ],
)
def test_a_feature_that_may_hold_lists_is_pointed_out(tmp_path, caplog, cells, feature, warning):
    build(tmp_path, {"features": [feature]}, nodes_csv=table(cells))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("node", "cells", "message"),
    [
        ({"label": "v"}, ["1,2", "4"], "'1,2'.*`decimal: \",\"`.*multilabel.*separator"),
        ({"label": "v"}, ["a;b", "a", "b"], "'a;b'.*separator: \";\".*kind: class"),
        ({"label": "v"}, ["[1, 2]", "NA"], "'NA' among lists.*`missing`"),
        ({"label": "v"}, ["tensor([0, 1])"], "as a flat list"),
        ({"label": "v"}, ["1 2", "3 4"], "'1 2'.*separator"),
        ({"features": "v"}, ["1,234.5", "2,345.5"], "no mark between thousands"),
        ({"features": "v"}, ["255,255,255", "1,2,3"], "separator"),
        ({"features": "v"}, ["(1,234)", "(2,345)"], "not a number"),
        ({"features": "v"}, ["[1. 2. ... 8. 9.]"], "values left out"),
        ({"features": "v"}, ["[[1, 2], [3, 4]]"], "not a number"),
        ({"features": "v"}, ["[1, 2]", "[1, 2]", "[1]"], "ragged list.*row 3"),
    ],
)
def test_doubtful_cells_are_refused(tmp_path, node, cells, message):
    with pytest.raises(lg.InputError, match=message):
        build(tmp_path, node, nodes_csv=table(cells))


@pytest.mark.parametrize("cell", ["0.5 1.5", "3 kg", "NA", "\\N"])
def test_categorical_is_not_advised_for_numbers(tmp_path, cell):
    with pytest.raises(lg.InputError, match="not a number") as caught:
        build(tmp_path, {"features": "v"}, nodes_csv=table([cell]))
    assert "categorical" not in str(caught.value).rpartition(")")[2]


names = st.text("ab ,;|'\"\\é😀", min_size=1, max_size=4)


@given(st.lists(st.lists(names, min_size=1, max_size=3), min_size=1, max_size=4))
def test_lists_that_python_and_json_write_come_back(rows):
    spec = TableSpec(place="test", label=("v",))
    for write in (repr, json.dumps):
        cells = pa.array(map(write, rows), pa.large_string())
        notation = choose_notation(spec, "v", survey(spec, "v", cells))
        assert split_cells(cells, notation).to_pylist() == rows
