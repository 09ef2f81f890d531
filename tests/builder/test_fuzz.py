"""Our own parsers, on damaged files: rows or an InputError, and nothing else.

FUZZ_EXAMPLES raises the number of tries.
"""

import csv
import io
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_gnn as lg
from lightning_gnn.builder.readers.arrays import map_array
from lightning_gnn.builder.readers.dispatch import read_file
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.builder.sources.files import File
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.spec.yaml_loader import read_yaml
from tests.builder.graphs import example, npy, record, tfrecords
from tests.builder.test_sources import CLEAN, EUROPEAN, JSONL, ROWS

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))
inserts = st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"\xff" * 9, b"[", b"\r"])
edits = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 4), inserts), max_size=4)


def damaged(data, changes):
    for at, count, insert in changes:
        at %= len(data) + 1
        data = data[:at] + insert + data[at + count :]
    return data


def read(suffix, data, columns, chunk_bytes):
    Path(name := f"table.{suffix}").write_bytes(data)
    table = TableSpec(place="fuzz", features={"x": ("f",)})
    parts = list(read_file(ReadRequest(table, File(name), columns, chunk_bytes)))
    for array in (array for part in parts for array in part.values()):
        array.validate(full=True)
    return {c: [v for part in parts for v in part[c].to_pylist()] for c in columns or ()}


@pytest.mark.parametrize(
    ("suffix", "data"), [("csv", CLEAN), ("csv", EUROPEAN), ("jsonl", JSONL)], ids=",;{"
)
@fuzz
@given(edits, st.sampled_from([None, ("id", "f")]), st.sampled_from([5, 999]))
def test_damaged_text(suffix, data, changes, columns, chunk_bytes):
    with suppress(lg.InputError):
        found = read(suffix, damaged(data.encode(), changes), columns, chunk_bytes)
        assert len(set(map(len, found.values()))) <= 1


@fuzz
@given(edits, st.booleans(), st.sampled_from([None, ("id", "f", "y")]))
def test_damaged_examples_with_sound_checksums(changes, packed, columns):
    data = record(damaged(example({**ROWS[0], "f": [1.0, 2.0]}, packed), changes))
    with suppress(lg.InputError):
        assert all(len(v) == 1 for v in read("tfrecord", data, columns, 64).values())


@fuzz
@given(edits)
def test_damaged_records_never_give_other_rows(changes):
    with suppress(lg.InputError):
        found = read("tfrecord", damaged(tfrecords(ROWS), changes), ("id",), 64)["id"]
        assert found == [row["id"] for row in ROWS]


@fuzz
@given(edits)
def test_damaged_arrays_and_specs(changes):
    Path("x.npy").write_bytes(damaged(npy(np.ones((3, 2))), changes))
    with suppress(lg.InputError):
        assert map_array(Path("x.npy"), "x").nbytes < Path("x.npy").stat().st_size
    Path("x.yaml").write_bytes(
        damaged(b"a: &x {b: [1, 2.5, !!str c]}\nd: *x\ne: 2024-01-02", changes)
    )
    with suppress(lg.InputError):
        assert isinstance(read_yaml("x.yaml"), dict)


integers = st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=4)
floats = st.floats(width=32, allow_nan=False)


@fuzz
@given(st.lists(st.tuples(integers, floats, st.text(min_size=1)), max_size=4), st.booleans())
def test_examples_come_back(rows, packed):
    data = tfrecords([dict(zip("ifs", row)) for row in rows], packed)
    assert list(zip(*read("tfrecord", data, tuple("ifs"), 64).values())) == rows


cells = st.text('ab ,;"\n#é', max_size=5).map("<{}>".format)


@fuzz
@given(st.lists(st.tuples(cells, cells), max_size=5), st.sampled_from(",;\t"), st.integers(1, 60))
def test_no_row_of_a_csv_is_lost_or_changed(rows, delimiter, chunk_bytes):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("p", "q"), *rows])
    assert (
        list(zip(*read("csv", text.getvalue().encode(), ("p", "q"), chunk_bytes).values())) == rows
    )
