"""Tables that lie next to a form which is read in a special way."""

import pytest

import lightning_gnn as lg
from tests.builder.graphs import build


@pytest.mark.parametrize(
    ("node_times", "edge_time"),
    [
        ((45_000, 23_000), 1_700_000_000),
        ((45_000, 2_958_465), 1_700_000_000),
        ((1_700_000_000, 157_766_400), 1_700_000_000_000),
        ((1_700_000_000, 253_402_300_799), 1_700_000_000_000),
    ],
)
def test_one_odd_date_does_not_hide_a_mix_of_units(tmp_path, node_times, edge_time):
    nodes = "id,t\n1,{}\n2,{}\n".format(*node_times)
    edges = f"a,b,t\n1,2,{edge_time}\n"
    with pytest.raises(lg.InputError, match="see its future"):
        build(tmp_path, {"time": "t"}, {"time": "t"}, nodes_csv=nodes, edges_csv=edges)


@pytest.mark.parametrize(
    "ids", [["0,0", "0,1", "1,0"], ["1.0", "2.0", "2.0.1"], ["1.0", "3.0-rc1"]]
)
def test_ids_that_only_resemble_floats_stay_text(tmp_path, ids):
    edges = f"a\tb\n{ids[0]}\t{ids[1]}\n"
    nodes = "id\tf\n" + "".join(f"{each}\t1\n" for each in ids)
    graph = build(tmp_path, {"delimiter": "\t"}, nodes_csv=nodes, edges_csv=edges)
    assert sorted(graph.original_ids(range(len(ids)))) == ids


def test_classes_may_share_parts(tmp_path):
    towns = ["Portland, ME", "Portland, OR", "Salem, MA", "Salem, OR"]
    nodes = "id,y\n" + "".join(f'{i},"{town}"\n' for i, town in enumerate(towns))
    graph = build(tmp_path, {"label": "y"}, nodes_csv=nodes, edges_csv="a,b\n0,1\n")
    assert list(graph.schema.label().classes) == towns


@pytest.mark.parametrize("marker", [-999, "-999.0"])
def test_a_missing_number_is_one_however_it_is_typed(tmp_path, marker):
    table = {"features": [{"column": "f", "fill": 0}], "missing": [marker]}
    nodes = "id,f\n1,-999.0\n2,-999\n3,-9990\n4,-999.5\n"
    graph = build(tmp_path, table, nodes_csv=nodes, edges_csv="a,b\n1,2\n")
    assert graph.node_features()["x"].flatten().tolist() == [0, 0, -9990, -999.5]


def test_splitting_rows_with_a_blank_label_changes_the_fingerprint(tmp_path):
    table = {"label": ["p", "q"], "split": {"val": 0.3}}
    graph = build(tmp_path, table, nodes_csv="id,p,q\n1,0,\n2,1,1\n", edges_csv="a,b\n1,2\n")
    assert len(graph.split("train")) + len(graph.split("val")) == 2
    assert graph.fingerprint != graph.manifest["content_hash"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["{t,f}", "{f,t}", "{f,f}"], [[1, 0], [0, 1], [0, 0]]),
        (["{'a'}", "{'b', 'a'}", "set()"], [[1, 0], [1, 1], [0, 0]]),
        (["('a',)", "('a', 'b')", "()"], [[1, 0], [1, 1], [0, 0]]),
    ],
)
def test_label_sets_as_postgres_and_python_print_them(tmp_path, cells, expected):
    nodes = "id\ty\n" + "".join(f"{i}\t{cell}\n" for i, cell in enumerate(cells)) + "\\.\n"
    graph = build(tmp_path, {"label": "y"}, nodes_csv=nodes, edges_csv="a,b\n0,1\n")
    assert graph.labels().tolist() == expected


@pytest.mark.parametrize(
    ("table", "cells", "message"),
    [
        ({"features": [{"column": "y", "categorical": True}]}, ["{a,b}", "\\N"], "among lists"),
        ({"features": [{"column": "y", "categorical": True}]}, ["Paris", "PARIS"], "stay apart"),
        ({"label": "y"}, ["caf\u00e9", "cafe\u0301."], "stay apart"),
        ({"label": "y"}, ["cat", "dog", "NA"], "'NA' is a class"),
        ({"label": "y"}, [f"${i}.50" for i in range(30)], "remove their unit"),
    ],
)
def test_a_doubtful_class_is_pointed_out(tmp_path, table, cells, message, caplog):
    nodes = "id\ty\n" + "".join(f"{i}\t{cell}\n" for i, cell in enumerate(cells))
    build(tmp_path, table, nodes_csv=nodes, edges_csv="a,b\n0,1\n")
    assert message in caplog.text


@pytest.mark.parametrize("key", ["label", "features"])
def test_thousands_are_never_offered_as_a_list(tmp_path, key):
    nodes = "id\ty\n0\t1,234.50\n1\t12,000.25\n"
    with pytest.raises(lg.InputError, match="between thousands") as caught:
        build(tmp_path, {key: "y"}, nodes_csv=nodes, edges_csv="a,b\n0,1\n")
    assert "separator" not in str(caught.value)


def test_the_advice_for_a_mix_of_times_fits_the_numbers(tmp_path):
    files = {"nodes_csv": "id,t\n1,2024-05-01\n", "edges_csv": "a,b,t\n1,1,20240531\n"}
    with pytest.raises(lg.InputError, match='format: "%Y%m%d"'):
        build(tmp_path, {"time": "t"}, {"time": "t"}, **files)


def test_a_row_of_sums_among_text_ids_is_pointed_out(tmp_path, caplog):
    build(tmp_path, nodes_csv="id\nann\nTotal\n", edges_csv="a,b\nann,ann\n")
    assert "'Total' is a node" in caplog.text
