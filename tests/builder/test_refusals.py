"""Sources that cannot be built are refused quickly, with an error that helps."""

import errno
import gzip
import pickle
import resource
import shutil
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.sparse
import torch
import yaml
from torch_geometric.data import Data

import lightning_gnn as lg
from lightning_gnn.builder.child_process import in_child
from tests.builder.graphs import build
from tests.builder.test_layouts import PAIRS, node_splits, ogb, write
from tests.helpers import shop_spec

UNKNOWN = {
    "g.gml": b"graph [\n  node [ id 1 ]\n  edge [ source 1 target: 1 ]\n]\n",
    "g.graphml": b'<?xml version="1.0"?>\n<graphml xmlns="http://x"><graph/></graphml>\n',
    "g.xlsx": b"PK\x03\x04\x14\x00\x00\x00\x08\x00\xff\xfe",
    "g.pt": pickle.dumps({"nodes": {}}),
    "g.json": b'{"directed": true, "nodes": [{"id": 1}], "edges": []}',
    "edges.csv": b"a,b\n1,2\n",
    "g.tar.gz": gzip.compress(b"a"),
    "empty": b"",
    "large.bin": bytes(range(256)) * 20_000,
}
HUGE = 10**10
BANNER = "%%MatrixMarket matrix "


def refusal(source, limit, amount):
    """The error of a build under a limit on a resource, and the seconds that it took."""

    def attempt():
        resource.setrlimit(limit, (amount, amount))
        start = time.monotonic()
        with pytest.raises(lg.InputError) as caught:
            lg.build_dataset(source, "root")
        return str(caught.value), time.monotonic() - start

    return in_child(attempt)


def quick_refusal(source):
    cap = psutil.Process().memory_info().data + 10**9
    message, seconds = refusal(source, resource.RLIMIT_DATA, cap)
    assert seconds < 15 and len(message) < 2000
    return message


@pytest.mark.parametrize("name", [*UNKNOWN, "folder", "g.zip", "g.npz"])
def test_an_unknown_file_gets_the_list_of_known_ones(name):
    write(".", UNKNOWN | {"folder/a.txt": b""})
    shutil.make_archive("g", "zip", "folder")
    np.savez("g.npz", edges=np.array(PAIRS))
    with pytest.raises(lg.InputError, match=f"(?s){name}.*Parquet.*OGB.*MatrixMarket") as caught:
        lg.build_dataset(name)
    assert "YAML" not in str(caught.value)


def test_a_spec_may_have_any_name(tmp_path):
    spec = shop_spec(tmp_path)
    assert lg.build_dataset(spec.rename("shop.spec")).num_nodes("n") == 40
    spec.write_text("nodes: {a: 1\nedges: 2\n")
    with pytest.raises(lg.InputError, match="(?s)not a YAML spec.*line 2"):
        lg.build_dataset(spec)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("graph.yaml", lambda: "nodes: [" + "1," * 1_500_000 + "]", "may nest 32 deep and hold"),
        ("graph.json", lambda: '{"nodes": [' + "1," * 1_500_000 + "1]}", "no known format"),
        ("graph.yaml", lambda: "nodes: 1" + ":1" * 500_000, "over 100 digits"),
        ("graph.yaml", lambda: "nodes: 1" + ":1" * 1000 + ".5", "not a YAML spec"),
        ("graph.yaml", lambda: "".join(f"%TAG !{i}! a\n" for i in range(10**5)), "%TAG"),
        ("metadata.yaml", lambda: f"a: &a {'x' * 10**6}\ngraph: [{'*a,' * 10**5}]", "characters"),
    ],
    ids=["values", "json", "base 60", "base 60 float", "tags", "long aliases"],
)
def test_a_hostile_document(name, make, message):
    Path(name).write_text(make())
    assert message in quick_refusal(name)


def test_huge_declared_sizes():
    pattern = BANNER + "coordinate pattern general\n"
    Path("nodes.mtx").write_text(f"{pattern}{HUGE} {HUGE} 1\n1 2\n")
    scipy.sparse.save_npz("m.npz", scipy.sparse.coo_array(([1], ([0], [1])), shape=(2, HUGE)))
    write("ogb", ogb(node_splits("time", [0], [1], [2]), **{"num-node-list": [HUGE]}))
    graph = {"nodes": [{"num": HUGE}], "edges": [{"format": "numpy", "path": "e.npy"}]}
    write("bolt", {"e.npy": np.array(PAIRS).T, "metadata.yaml": {"graph": graph}})
    data = Data(edge_index=torch.tensor(PAIRS).T, num_nodes=HUGE)
    for source in ("nodes.mtx", "m.npz", "ogb", "bolt", data, [data]):
        assert "declares 10,000,000,000 nodes" in quick_refusal(source)

    Path("entries.mtx").write_text(f"{pattern}9 9 {HUGE}\n1 2\n")
    Path("dense.mtx").write_text(f"{BANNER}array real general\n100000 100000\n1\n")
    for source in ("entries.mtx", "dense.mtx"):
        assert "declares 10,000,000,000 entries" in quick_refusal(source)
    lines = f"{pattern}9 9 {10**7}\n".encode() + b"1 2\n" * 10**7
    Path("bomb.mtx.gz").write_bytes(gzip.compress(lines, 1))
    assert "unpacks to over" in quick_refusal("bomb.mtx.gz")


def test_a_full_disk_is_never_blamed_on_the_source(tmp_path):
    text = BANNER + "coordinate pattern general\n9 9 3000\n" + "1 2\n" * 3000
    Path("g.mtx").write_text(text)
    Path("g.mtx.gz").write_bytes(gzip.compress(text.encode()))
    with zipfile.ZipFile("g.zip", "w") as archive:
        archive.writestr("g.mtx", text)
    spec = yaml.safe_load(shop_spec(tmp_path, items=1000).read_text())
    spec["nodes"]["n"]["files"] = f"file://{tmp_path}/nodes.csv"
    for source in ("g.mtx", "g.mtx.gz", "g.zip", spec):
        message, _ = refusal(source, resource.RLIMIT_FSIZE, 5000)
        assert message.startswith(f"Cannot build in root: [Errno {errno.EFBIG}]")
    data = Data(x=torch.rand(4, 1000), edge_index=torch.tensor(PAIRS).T)
    for source in (data, [data]):
        message, _ = refusal(source, resource.RLIMIT_FSIZE, 5000)
        assert "/lightning_gnn-" in message and "TMPDIR" in message


def test_an_unknown_endpoint_is_not_advised_away(tmp_path):
    with pytest.raises(lg.InputError, match="'007'.*leading zeros") as caught:
        build(tmp_path, nodes_csv="id\n7\n", edges_csv="a,b\n7,007\n")
    assert "drop" not in str(caught.value)
    with pytest.raises(lg.InputError, match="lacks: 3, of 2 .* set `num_nodes`"):
        lg.build_dataset(Data(edge_index=torch.tensor(PAIRS).T, num_nodes=2))
