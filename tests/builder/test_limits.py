"""A small file that unpacks to a huge row is refused before memory is taken for it."""

import gzip
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import lightning_gnn as lg
from lightning_gnn.builder import limits
from lightning_gnn.builder.readers.dispatch import read_file
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.builder.sources.files import File
from lightning_gnn.builder.spec.fields import TableSpec
from tests.builder.graphs import build, record

NO_FILES = {"files": None, "id": None}


@pytest.mark.parametrize(
    ("name", "head", "item"),
    [
        ("n.jsonl.gz", b'{"id": 1, "f": [', b"0,"),
        ("n.jsonl.gz", b'{"id": 1, "f": "', b"ab"),
        ("n.jsonl.gz", b'{"id": 1, "f": [', b"[]"),
        ("n.csv.gz", b'id,f\n1,"', b"0;"),
        ("n.csv.gz", b"id,f", b",g"),
    ],
)
def test_one_huge_line(name, head, item):
    Path(name).write_bytes(gzip.compress(head) + gzip.compress(item * 10**6) * 52)
    request = ReadRequest(TableSpec(place="test"), File(name), ("id", "f"), 1 << 24)
    tracemalloc.start()
    try:
        with pytest.raises(lg.InputError, match="has a line that is over the limit"):
            list(read_file(request))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * limits.RECORD_BYTES


def test_a_list_that_is_too_long(tmp_path):
    length = limits.FEATURE_WIDTH + 1
    tables = {
        "nodes_parquet": {
            "id": [1],
            "f": pa.FixedSizeListArray.from_arrays(np.zeros(length), length),
        },
        "nodes_jsonl": f'{{"id": 1, "f": {[0] * length}}}',
        "nodes_csv": 'id,f\n1,"[' + "0\n" * length + ']"\n',
    }
    for name, content in tables.items():
        with pytest.raises(lg.InputError, match="has a list of 1,048,577 values"):
            build(tmp_path, {"label": "f"}, **{name: content})


def test_one_long_list_among_many_empty_cells(tmp_path):
    nodes = "id,f\n1," + ";".join("0" * 10**6) + "".join(f"\n{i}," for i in range(2, 10**5))
    with pytest.raises(lg.InputError, match="99,998 row.* a ragged list"):
        build(tmp_path, {"features": "f"}, nodes_csv=nodes)


def test_a_huge_record(tmp_path):
    with pytest.raises(lg.InputError, match="is over the limit"):
        build(tmp_path, nodes_tfrecord=record(b"", claimed=52 * 10**6))


def test_a_huge_count(tmp_path, monkeypatch):
    with pytest.raises(lg.InputError, match="count is 1,000,000,000,000, over the limit"):
        build(tmp_path, {**NO_FILES, "count": 10**12})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(
        lg.InputError, match="10,000,000,000 nodes, whose ids alone take over 200 GB"
    ):
        build(tmp_path, {**NO_FILES, "count": 10**10}, options={"memory_limit": "1GB"})
