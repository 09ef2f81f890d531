"""Times of different kinds are converted by their unit, or refused."""

import json
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lightning_gnn as lg
from lightning_gnn.builder.encoders.times import _microseconds
from tests.builder.graphs import build

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
NOON = datetime(2024, 3, 1, 12, tzinfo=timezone.utc)
SECONDS = int(NOON.timestamp())
MICROSECONDS = SECONDS * 10**6


def timed(folder, node_time, edge_time, node_keys=None, edge_keys=None):
    return build(
        folder,
        {"time": {"column": "t", **(node_keys or {})}},
        {"time": {"column": "t", **(edge_keys or {})}},
        nodes_csv=f"id,t\n1,{node_time}\n",
        edges_csv=f"a,b,t\n1,1,{edge_time}\n",
    )


def begin_temporal_use(graph):
    sampler = lg.NeighborSampler([-1], temporal="uniform")
    data = lg.GraphDataModule(graph, lg.NodeTask(predict=[0]), sampler)
    return next(iter(data.predict_dataloader()))


@pytest.mark.parametrize(
    ("cell", "keys", "expected"),
    [
        (SECONDS, {"unit": "s"}, MICROSECONDS),
        (f"{SECONDS}.25", {"unit": "s"}, MICROSECONDS + 250_000),
        (SECONDS * 1000 + 1, {"unit": "ms"}, MICROSECONDS + 1000),
        (MICROSECONDS + 1, {}, MICROSECONDS + 1),
        (MICROSECONDS * 1000 + 1999, {"unit": "ns"}, MICROSECONDS + 1),
        (19783.5, {"unit": "days"}, MICROSECONDS),
        (45352.5416666667, {"unit": "spreadsheet"}, MICROSECONDS + 3600 * 10**6),
        (20240301, {"format": "%Y%m%d"}, MICROSECONDS - 12 * 3600 * 10**6),
        (1970, {"format": "%Y"}, 0),
        (0, {}, 0),
    ],
)
def test_numbers_beside_dates(tmp_path, cell, keys, expected):
    graph = timed(tmp_path, "2024-03-01T21:00+09:00", cell, edge_keys=keys)
    assert graph.node_stores["n"].time.item() == MICROSECONDS
    assert graph.edge_stores["n", "e", "n"].time.item() == expected
    assert graph.manifest["times"]["nodes.n"] == "dates"


@pytest.mark.parametrize(
    ("node_time", "edge_time", "message"),
    [
        ("2024-03-01", SECONDS, "nodes.n look like dates.*edges.e like Unix seconds.*unit: s"),
        ("2024-03-01", 45352, "like spreadsheet days"),
        ("2024-03-01", 17, "like small whole numbers"),
        (SECONDS * 1000, SECONDS, "Unix milliseconds.*Unix seconds"),
        (20240301, 2024, "YYYYMMDD.*years"),
    ],
)
def test_a_mix_is_refused(tmp_path, node_time, edge_time, message):
    with pytest.raises(lg.InputError, match=message):
        timed(tmp_path, node_time, edge_time)


def test_steps_are_kept_as_they_are(tmp_path):
    steps = {"unit": "steps"}
    graph = timed(tmp_path, 45000, 2000, steps, steps)
    assert begin_temporal_use(graph).blocks[0].edge_times.tolist() == [2000]


def test_a_wrong_unit(tmp_path, caplog):
    with pytest.raises(lg.InputError, match="Check the unit"):
        timed(tmp_path, 0, SECONDS * 1000, edge_keys={"unit": "s"})
    timed(tmp_path, 0, SECONDS, edge_keys={"unit": "ms"})
    assert "may be in the units ms and s" in caplog.text


def test_two_units_in_one_column_are_pointed_out(tmp_path, caplog):
    build(tmp_path, {"time": "t"}, nodes_csv=f"id,t\n1,{SECONDS}\n2,{MICROSECONDS * 1000}\n")
    assert "may be in the units ns and s" in caplog.text


def test_a_dataset_without_recorded_kinds_opens_but_is_not_sampled_by_time(tmp_path):
    steps = {"unit": "steps"}
    path = timed(tmp_path, MICROSECONDS, SECONDS, steps, steps).path
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["times"]
    (path / "manifest.json").write_text(json.dumps(manifest))
    graph = lg.Graph.open(path)
    with pytest.raises(lg.InputError, match="like dates.*like Unix seconds.*force=true"):
        begin_temporal_use(graph)


def test_a_mix_in_tensors():
    graph = lg.Graph.from_tensors([[0], [0]], node_time=[SECONDS * 1000], edge_time=[SECONDS])
    with pytest.raises(lg.InputError, match="Convert them to one unit"):
        begin_temporal_use(graph)


@given(st.datetimes(datetime(1900, 3, 1), datetime(2200, 1, 1)))
def test_every_unit_gives_the_instant(moment):
    since = moment.replace(microsecond=0, tzinfo=timezone.utc) - EPOCH
    seconds = since // timedelta(seconds=1)
    days = since / timedelta(days=1)
    spellings = {"s": seconds, "ms": seconds * 1e3, "us": seconds * 10**6, "ns": seconds * 10**9}
    for unit, number in (spellings | {"days": days, "spreadsheet": days + 25569}).items():
        times, bad = _microseconds(np.array([number]), unit)
        assert (times.tolist(), bad.tolist()) == ([seconds * 10**6], [False])
