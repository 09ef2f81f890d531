"""Every format and spelling of a table gives the graph of the clean CSV."""

import bz2
import functools
import gzip
import http.server
import json
import lzma
import threading
import zipfile

import numpy as np
import pyarrow as pa
import pytest

import lightning_gnn as lg
from lightning_gnn.builder.options import Options
from tests.builder.graphs import build, edge_list, example, npy, record, stored, tfrecords
from tests.helpers import simple_spec, write_spec

NODE = {"features": ["f"], "label": "y", "split": "s"}
ROWS = [
    {"id": 1, "f": 0.5, "y": "café", "s": "train"},
    {"id": -2, "f": 3.0, "y": "tea", "s": "val"},
    {"id": 2**53 + 1, "f": -1.25, "y": "tea", "s": "test"},
]
CLEAN = "id,f,y,s\n" + "".join(",".join(map(str, row.values())) + "\n" for row in ROWS)
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPELLINGS = {
    "tabs": ("csv", CLEAN.replace(",", "\t")),
    "spaces": ("txt", CLEAN.replace(",", "  ")),
    "mark": ("csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
    "decimal commas": ("csv", EUROPEAN),
    "utf-16": ("csv", CLEAN.encode("utf-16")),
    "blank rows": ("csv", "\n" + CLEAN.replace("\n", "\n\n,,,\n")),
    "title": ("csv", "Our nodes, by date\n# saved today\n\n" + CLEAN),
    "header": ("csv", CLEAN.replace("id,f,y,s", " ID , F,Y ,S")),
    "split names": ("csv", CLEAN.replace("val", " Validation").replace("train", "TRAIN")),
    "quotes": ("csv", '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"'),
    "gzip": ("csv.gz", gzip.compress(CLEAN.encode())),
    "bzip2": ("csv.bz2", bz2.compress(CLEAN.encode())),
    "xz": ("jsonl.xz", lzma.compress(JSONL.encode())),
    "zstd": ("csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
    "json lines": ("jsonl", JSONL),
    "mixed keys": ("jsonl", JSONL.replace('"f"', '"F"', 1)),
    "parquet": ("parquet", {key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "tfrecord": ("tfrecord", tfrecords(ROWS)),
    "unpacked": ("tfrecord", tfrecords(ROWS, packed=False)),
    "gzip, unnamed": ("tfrecord", gzip.compress(tfrecords(ROWS))),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    graph = build(tmp_path_factory.mktemp("clean"), NODE, nodes_csv=CLEAN)
    assert graph.original_ids([0, 1, 2]).tolist() == [-2, 1, 2**53 + 1]
    assert graph.node_features()["x"].tolist() == [[3], [0.5], [-1.25]]
    return stored(graph), graph.schema


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("chunk_bytes", [7, 10**6])
def test_every_spelling_gives_the_clean_graph(tmp_path, monkeypatch, clean, spelling, chunk_bytes):
    monkeypatch.setattr(Options, "chunk_bytes", chunk_bytes)
    suffix, content = SPELLINGS[spelling]
    graph = build(tmp_path, NODE, **{f"nodes_{suffix}": content})
    assert (stored(graph), graph.schema) == clean


def test_shards_in_a_folder_a_glob_and_a_zip(tmp_path, clean):
    (tmp_path / "n/part-1").mkdir(parents=True)
    (tmp_path / "n/_SUCCESS").touch()
    (tmp_path / "n/part-0.tfrecord").write_bytes(tfrecords(ROWS[:1]))
    (tmp_path / "n/part-1/a.jsonl").write_text(JSONL.partition("\n")[2])
    with zipfile.ZipFile(tmp_path / "n.csv.zip", "w") as archive:
        archive.writestr("n.csv", CLEAN)
    for files in ("n", "n/part-*", "n.csv.zip"):
        assert stored(build(tmp_path, {**NODE, "files": files})) == clean[0]
    (tmp_path / "n/part-2.csv").symlink_to("gone.csv")
    with pytest.raises(lg.InputError, match="part-2.csv is a link that leads nowhere"):
        build(tmp_path, {**NODE, "files": "n"})


@pytest.mark.parametrize("stray", ["from,to", "Total,4"])
def test_strays_among_integer_ids_are_pointed_out(tmp_path, caplog, stray):
    files = {"nodes_csv": "id\n1\n2\n3\n", "edges_csv": f"a,b\n{stray}\n"}
    build(tmp_path, None, {"unknown": "create"}, **files)
    assert f"among its integer ids are ['{stray.split(',')[0]}'" in caplog.text


def test_urls(tmp_path, clean):
    write_spec(tmp_path / "www", simple_spec(NODE), nodes_csv=CLEAN, edges_csv="a,b\n1,1\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        try:
            assert stored(lg.build_dataset(f"{base}/graph.yaml", "root")) == clean[0]
            with pytest.raises(lg.InputError, match="gone.csv") as caught:
                build(tmp_path, {"files": f"{base}/gone.csv?token=secret"})
            assert "secret" not in str(caught.value)
        finally:
            server.shutdown()
    graph = build(tmp_path, {**NODE, "files": f"file://{tmp_path}/www/nodes.*"})
    assert stored(graph) == clean[0]


def test_arrays_as_columns(tmp_path):
    x = np.arange(6.0).reshape(3, 2)
    files = {"x_npy": npy(np.asfortranarray(x.astype(">f4"))), "nodes_csv": "id\n3\n1\n2\n"}
    graph = build(tmp_path, {"features": ["x.npy"]}, **files)
    assert graph.node_features()["x"][graph.internal_ids([3, 1, 2])].tolist() == x.tolist()
    graph = build(tmp_path, {"features": ["x.npy"], "files": None, "id": None})
    assert graph.node_features()["x"].tolist() == x.tolist()


def test_an_edge_list_with_its_header_in_a_comment(tmp_path):
    text = "# Nodes: 2\n#FromNodeId\tToNodeId\n1\t2\n2 1\n"
    edge = {"columns": ["a", "b"], "delimiter": " "}
    graph = build(tmp_path, None, edge, nodes_csv="id\n1\n2\n", edges_csv=text)
    assert sorted(edge_list(graph)) == [(1, 2, 0), (2, 1, 1)]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-25",
        "25.03.2024",
        "3/25/2024",
        "25/03/2024 00:00",
        "25 Mar 2024",
        "2024-03-25T00:00Z",
    ],
)
def test_dates(tmp_path, cell):
    graph = build(tmp_path, {"time": "t"}, nodes_csv=f"id,t\n1,{cell}\n")
    assert graph.node_stores["n"].time.item() == np.datetime64("2024-03-25", "us").astype(int)


def test_a_stated_format_of_times(tmp_path):
    node = {"time": {"column": "t", "format": "%Y-%m-%d %H.%M"}}
    graph = build(tmp_path, node, nodes_csv="id,t\n1,1970-01-01 00.30\n")
    assert graph.node_stores["n"].time.item() == 1800 * 10**6


GOOD = record(example(ROWS[0]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nodes_tfrecord": GOOD + GOOD[:-1]}, f"record 2 of .*, at byte {len(GOOD)}, is cut off"),
        ({"nodes_tfrecord": GOOD[:20] + b"?" + GOOD[21:]}, "record 1 .* not match its checksum"),
        ({"nodes_tfrecord": record(b"", claimed=2**40)}, "is over the limit"),
        ({"nodes_tfrecord": record(b"\x0a\x7f")}, "is not a tf.Example"),
        ({"nodes_tfrecord": GOOD + record(example({"id": "a", "f": 1.0}))}, "another type of 'id'"),
        ({"nodes_tfrecord": record(example({"id": 1, "g": 1.0}))}, "has no column 'f'"),
        ({"nodes_csv.gz": gzip.compress(CLEAN.encode())[:-9]}, "cannot read .*nodes.csv.gz"),
        ({"nodes_jsonl": JSONL + "{oops\n"}, "line 4 of .* is not a JSON object"),
        ({"nodes_jsonl": '{"id": 1, "f": {"a": 1}}'}, "line 1 of .* nests values in 'f'"),
        ({"nodes_csv": "id;f\n1;1,234\n"}, "may be decimal or mark thousands"),
        ({"nodes_csv": "id;f\n1;1.234\n2;950\n"}, "the point may be decimal or mark"),
        ({"nodes_csv": "id;f\n1;1,5\n2;1.5\n"}, "has decimal commas, but also '1.5'"),
        ({"nodes_csv": CLEAN.encode("utf-16-le")}, "UTF-16 without a byte-order mark"),
        ({"nodes_csv": CLEAN.encode() + b"9,1,\xe9,val\n"}, "cannot decode"),
    ],
)
def test_damage_is_named(tmp_path, files, message):
    with pytest.raises(lg.InputError, match=message):
        build(tmp_path, {"features": ["f"]}, **files)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.ones((1, 4)))[:-3], r"ends at byte 157, but its shape \(1, 4\) ends at byte 160"),
        (npy(np.array([print], object)), "holds object"),
        (npy(np.ones((2, 4))), "1 in `files`, 2 in x.npy"),
        (npy(np.ones((0, 2**21))), "of 1 to 1,048,576 numbers"),
    ],
    ids=["cut", "pickled", "long", "wide"],
)
def test_bad_arrays(tmp_path, content, message):
    with pytest.raises(lg.InputError, match=message):
        build(tmp_path, {"features": ["x.npy"]}, nodes_csv="id\n1\n", x_npy=content)


@pytest.mark.parametrize(
    "text",
    [
        "[" * 40 + "]" * 40,
        "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
        "#" * 2**23,
    ],
    ids=["deep", "aliases", "long"],
)
def test_a_spec_has_limits(tmp_path, text):
    (tmp_path / "graph.yaml").write_text(text)
    with pytest.raises(lg.InputError, match="may nest 32 deep|it is over 4.19 MB"):
        lg.build_dataset(tmp_path, "root")
