"""Tables as Spark, Hive and database dumps leave them, and the specs that are drafted for them."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

import lightning_gnn as lg
from lightning_gnn.builder import dataset
from lightning_gnn.builder.spec.draft import draft_spec
from lightning_gnn.distributed.hosts import Hosts
from tests.builder.graphs import build, edge_list, splits_of, stored, tfrecords
from tests.helpers import simple_spec, write_spec

ROWS = {
    "id": [1, 2, 3, 4],
    "f": [0.5, 1.5, 2.5, 3.5],
    "y": ["a/b c", "d=é", "a/b c", None],
    "split": ["train", "val", "test", None],
}
NODE = {"features": ["f"], "label": "y", "split": "split"}


def write_spark_folder(folder, kind, rows=ROWS, by=("split", "y")):
    ds.write_dataset(
        pa.table(rows), folder, format=kind, partitioning=list(by), partitioning_flavor="hive"
    )
    part = next(folder.rglob(f"*.{kind}"))
    (folder / "_temporary/0").mkdir(parents=True)
    (folder / "_temporary/0" / part.name).write_bytes(part.read_bytes())
    for name in ("_SUCCESS", "_committed_1", f".{part.name}.crc", f"{part.name}.md5"):
        (folder / name).write_text("marker")
        (part.parent / name).write_text("marker")
    (part.parent / f"part-00.{kind}").touch()
    if kind == "parquet":
        pq.write_table(pa.table({}), part.parent / "part-01.parquet")
    else:
        (part.parent / "part-01.csv.gz").write_bytes(gzip.compress(b""))


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_spark_folder_is_one_table(tmp_path, kind):
    clean = build(tmp_path, NODE, nodes_parquet=ROWS)
    write_spark_folder(tmp_path / "n", kind)
    for files in ("n", "n/*", f"n/**/*.{kind}", "n/split=*/*/*"):
        graph = build(tmp_path, {**NODE, "files": files})
        assert (stored(graph), graph.schema) == (stored(clean), clean.schema)


def test_partition_columns_beside_other_formats(tmp_path):
    parts = {"train/a.jsonl": b'{"id": 1}', "val/a.tfrecord": tfrecords([{"id": 2}])}
    for name, content in (parts | {"test/a.csv": b"id\n3\n"}).items():
        Path(f"n/Split={name}").parent.mkdir(parents=True)
        Path(f"n/Split={name}").write_bytes(content)
    assert splits_of(build(tmp_path, {"files": "n", "split": "split"})) == [{1}, {2}, {3}]


def test_a_partition_column_may_begin_with_an_underscore(tmp_path):
    Path("n/_y=a").mkdir(parents=True)
    Path("n/_y=a/part-0.csv").write_text("id\n1\n")
    assert build(tmp_path, {"files": "n", "label": "_y"}).schema.label().classes == ("a",)


def test_renaming_a_partition_rebuilds(tmp_path):
    Path("n/y=a").mkdir(parents=True)
    Path("n/y=a/part-0.csv").write_text("id\n1\n")
    assert build(tmp_path, {"files": "n", "label": "y"}).schema.label().classes == ("a",)
    Path("n/y=a").rename("n/y=b")
    assert build(tmp_path, {"files": "n", "label": "y"}).schema.label().classes == ("b",)


def test_folders_enter_the_fingerprint_only_where_they_are_read(tmp_path):
    def fingerprint(folder, text):
        Path("n", folder).mkdir(parents=True)
        Path("n", folder, "part-0.csv").write_text(text)
        graph = build(tmp_path, {"files": "n", "label": "y"})
        shutil.rmtree("n")
        return graph.fingerprint

    assert fingerprint("y=a", "id,y\n1,a\n") == fingerprint("plain", "id,y\n1,a\n")
    assert fingerprint("y=a", "id\n1\n") != fingerprint("y=b", "id\n1\n")


def test_a_folder_above_the_spec_states_no_column(tmp_path):
    with pytest.raises(lg.InputError, match="no column 'y'"):
        build(tmp_path / "y=a", {"label": "y"}, nodes_csv="id\n1\n")


def test_a_column_that_the_file_repeats_keeps_the_fingerprint(tmp_path):
    rows = {"id": [1], "y": ["a"]}
    plain = build(tmp_path, {"label": "y"}, nodes_parquet=rows)
    assert (
        build(tmp_path / "y=a", {"label": "y"}, nodes_parquet=rows).fingerprint == plain.fingerprint
    )


def test_a_delta_table_is_pointed_out(tmp_path):
    Path("n/_delta_log").mkdir(parents=True)
    Path("n/_delta_log/0.json").write_text("{}")
    Path("n/part-0.csv").write_text("id\n1\n")
    with pytest.warns(UserWarning, match="is a Delta table"):
        assert build(tmp_path, {"files": "n"}).num_nodes() == 1


def test_missing_on_the_spec_and_on_a_table(tmp_path):
    feature = {"features": [{"column": "f", "fill": 7}]}
    spec = simple_spec({**feature, "label": "y"}, {**feature, "missing": [-999]})
    spec["missing"] = ["\\N", "NA"]
    spec["edges"]["e"]["files"] = "edges.parquet"
    edges = {"a": [1, 2], "b": [1, 2], "f": [-999.0, 3.0]}
    path = write_spec(tmp_path, spec, nodes_csv="id,f,y\n1,\\N,NA\n2,3,x\n", edges_parquet=edges)
    graph = lg.build_dataset(path, "root")
    assert graph.node_features()["x"].tolist() == graph.edge_features()["x"].tolist() == [[7], [3]]
    assert graph.labels().tolist() == [-1, 0]

    spec["nodes"]["n"] |= {"missing": [], "features": None}
    assert lg.build_dataset(write_spec(tmp_path, spec), "root").schema.label().classes == (
        "NA",
        "x",
    )
    with pytest.raises(lg.InputError, match="Put each spelling in quotes"):
        lg.build_dataset(write_spec(tmp_path, spec | {"missing": [None]}), "root")


def test_short_rows(tmp_path):
    short = 'id,note,y,s\n1,"two\nlines",a,train\n2,"x, y",b\n3\n'
    node = {"label": "y", "split": "s"}
    with pytest.raises(lg.InputError, match="line 4 of .* has 3 cell.*`short_rows: pad`"):
        build(tmp_path, node, nodes_csv=short)
    node["short_rows"] = "pad"
    graph = build(tmp_path, node, nodes_csv=short)
    assert (graph.labels().tolist(), splits_of(graph)) == ([0, 1, -1], [{1}, set(), set()])
    with pytest.raises(lg.InputError, match="line 6 of .* has 5 cell"):
        build(tmp_path, node, nodes_csv=short + "4,x, y,a,val\n")


@pytest.mark.parametrize(
    ("saved", "stated"),
    [("cp1251", "windows-1251"), ("cp866", "cp866"), ("utf-16", None), ("utf-8-sig", "latin-1")],
)
def test_an_encoding_is_stated_or_marked(tmp_path, saved, stated):
    nodes = "\r".join(["id", "1", "щит"]).encode(saved)
    graph = build(tmp_path, {"encoding": stated}, nodes_csv=nodes)
    assert graph.original_ids([0, 1]).tolist() == ["1", "щит"]


@pytest.mark.parametrize("name", ["nodes_csv", "nodes_jsonl"])
def test_an_encoding_is_not_guessed(tmp_path, name):
    text = "\n".join(["id", "щит"]) if name == "nodes_csv" else '{"id": "щит"}'
    with pytest.raises(lg.InputError, match="cannot decode .*nodes.*Set `encoding`"):
        build(tmp_path, **{name: text.encode("cp1251")})


def build_on_two_machines(spec, root, monkeypatch):
    """Each machine is a thread."""
    store = dist.HashStore()
    ranks = [0, 1]

    def rendezvous(_):
        rank = ranks.pop()
        return SimpleNamespace(
            join=lambda: Hosts(rank, 2, store), once_per_machine=lambda work: work()
        )

    monkeypatch.setattr(dataset.Rendezvous, "of", rendezvous)
    monkeypatch.setattr(dataset, "in_child", lambda work: work())
    with ThreadPoolExecutor(2) as pool:
        builds = [pool.submit(lg.build_dataset, spec, root, spread=2) for _ in range(2)]
    return builds[0].result()


def test_machines_that_see_different_spellings_agree(tmp_path, monkeypatch):
    parts = {
        "n/s=train": "id,y,t\n1,3,2024-03-01\n",
        "n/s=val": "id,y,t\n2.0,3;4,2024-03-02\n",
        "e/t=1709251200": "a,b\n1,7\n",
        "e/t=1709337600": "a,b\n2,7.0\n",
    }
    for folder, text in parts.items():
        Path(folder).mkdir(parents=True)
        Path(folder, "part-0.csv").write_text(text)
    node = {"files": "n", "label": "y", "split": "s", "time": "t"}
    edge = {
        "files": "e",
        "dst": {"type": "tag", "column": "b"},
        "time": {"column": "t", "unit": "s"},
    }
    spec = simple_spec(node, edge)
    spec["nodes"]["tag"] = {}
    alone = lg.build_dataset(spec, "alone", partitions=2)
    assert sorted(edge_list(alone)) == [(1, 7, 0), (2, 7, 1)]
    assert alone.labels("n")[alone.internal_ids([1, 2], "n")].tolist() == [[1, 0], [1, 1]]
    spread = build_on_two_machines(spec, "spread", monkeypatch)
    assert (stored(spread), spread.fingerprint) == (stored(alone), alone.fingerprint)
    assert spread.manifest["times"] == {"nodes.n": "dates", "edges.e": "dates"}


def test_machines_that_see_vectors_of_different_lengths_refuse(tmp_path, monkeypatch):
    files = {"n0_csv": "id,f\n1,1;2\n", "n1_csv": "id,f\n2,1;2;3\n", "edges_csv": "a,b\n1,2\n"}
    spec = write_spec(tmp_path, simple_spec({"files": "n?.csv", "features": "f"}), **files)
    with pytest.raises(lg.InputError, match="'f' has lists of . in one file, and of . in another"):
        build_on_two_machines(spec, "spread", monkeypatch)


def drafted(**files):
    write_spec(Path("tables"), {}, **files).write_text(draft_spec(Path("tables")))
    return lg.build_dataset("tables/graph.yaml", "root")


def test_a_draft_of_spark_folders():
    ids = list(range(12))
    nodes = {"id": ids, "label": [i % 2 for i in ids], "split": ["train", "val", "test"] * 4}
    write_spark_folder(Path("tables/users"), "parquet", nodes, ["split"])
    edges = {"src": [float(i) for i in ids], "dst": ids[::-1], "day": [1, 2] * 6}
    write_spark_folder(Path("tables/knows"), "csv", edges, ["day"])
    graph = drafted()
    assert splits_of(graph) == [set(ids[i::3]) for i in range(3)]
    assert graph.schema.relations == [("users", "knows", "users")]


def test_a_draft_of_a_dump_with_lists_and_float_ids():
    tags = ["a|b", "b", "a", "c|a"]
    rows = [f'{i},"[{i}, 0.5]",{tags[i % 4]},"{i % 2},2",\\N' for i in range(8)]
    nodes = "\n".join(
        ["id,vector,tags,label,age", '8,"[8, 0.5]",a,2,1.5', *rows, '9,"[9, 0.5]",b,2']
    )
    graph = drafted(users_csv=nodes, knows_csv="a,b\n1,2.0\n2,3.0\n2,4.0\n")
    assert graph.schema.label().classes == (0, 1, 2)
    assert graph.node_features()["x"][3].tolist() == [3, 0.5, 1, 0, 1, 1.5]
    assert (1, 2, 0) in edge_list(graph)


def test_a_draft_with_decimal_commas_and_unlabelled_rows():
    graph = drafted(users_csv="id;f;y\n1;0,5;1,5\n2;1,5;NA\n", knows_csv="src;dst\n1;2\n")
    assert graph.node_features()["x"].tolist() == [[0.5], [1.5]]
    assert json.dumps(graph.labels().tolist()) == "[1.5, NaN]"


def test_a_draft_does_not_take_row_numbers_for_a_foreign_key():
    graph = drafted(
        results_csv="resultId,x\n1,0.5\n2,0.5\n3,0.5\n",
        races_csv="raceId,x\n1,0.5\n2,0.5\n",
        teams_csv="teamId,x\n1,0.5\n2,0.5\n",
        team_results_csv="teamResultId,raceId,teamId\n1,1,1\n2,1,2\n3,2,1\n",
        knows_csv="src,dst,resultId\n1,2,3\n",
    )
    assert graph.schema.relation("team_results")[::2] == ("races", "teams")


def test_a_draft_leaves_the_encoding_to_the_user():
    with pytest.raises(lg.InputError, match="Set `encoding`"):
        drafted(knows_csv="\n".join(["src,dst", "щит,дым"]).encode("cp1251"))
    spec = Path("tables/graph.yaml")
    spec.write_text(spec.read_text().replace("# encoding: windows-1252", "encoding: cp1251"))
    assert ("щит", "дым", 0) in edge_list(lg.build_dataset(spec, "root"))
