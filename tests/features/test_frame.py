"""Frames against a dict of plain tensors."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_gnn as lg
from tests.helpers import homogeneous

KINDS = {"a": ((3,), torch.float32), "b": ((), torch.int64), "c": ((2, 2), torch.float64)}
CASTS = {
    "half": torch.half,
    "bfloat16": torch.bfloat16,
    "float": torch.float,
    "double": torch.double,
}
STEPS = ["select", "mask", "slice", "read", "set", "delete", "update", "add_rows", "add_column"]
STEPS += ["append", "initializer", "clone", "deep", "pickle", "device", *CASTS]


class Counting(lg.FeatureStore):
    def __init__(self, rows):
        super().__init__(rows.shape, rows.dtype)
        self.rows, self.reads = rows, []

    def read(self, ids):
        self.reads.append(ids.tolist())
        return self.rows[ids]


def rows_like(count, shape, dtype):
    return (torch.randn(count, *shape, dtype=torch.float64) * 50).to(dtype)


class Both:
    def __init__(self, stored):
        self.plain = {name: rows_like(6, *kind) for name, kind in KINDS.items()}
        self.count, self.fill = 6, {}
        self.frame = lg.Frame({k: Counting(v) if stored else v for k, v in self.plain.items()})

    def blank(self, name, count, shape, dtype):
        return torch.full((count, *shape), self.fill.get(name, self.fill.get(None, 0)), dtype=dtype)

    def kind(self, name):
        rows = self.plain.get(name)
        return KINDS[name] if rows is None else (rows.shape[1:], rows.dtype)

    def step(self, step, name, number):
        frame, plain, count = self.frame, self.plain, self.count
        picks = {
            "select": torch.randint(max(count, 1), (number * bool(count),)),
            "mask": torch.rand(count) < 0.7,
            "slice": slice(number % 3, None, 2),
        }
        if step in picks:
            self.frame, self.count = (
                frame.select(picks[step]),
                len(torch.arange(count)[picks[step]]),
            )
            self.plain = {k: v[picks[step]] for k, v in plain.items()}
        elif step in CASTS:
            self.frame = getattr(frame, step)()
            self.plain = {
                k: v.to(CASTS[step]) if v.is_floating_point() else v for k, v in plain.items()
            }
        elif step == "read" and name in plain:
            assert_close(frame[name], plain[name], rtol=0, atol=0)
        elif step == "set":
            frame[name] = plain[name] = rows_like(count, *KINDS[name])
        elif step == "delete" and name in plain:
            del frame[name], plain[name]
        elif step == "update":
            ids = torch.randperm(count)[:number]
            frame.update_rows(ids, {name: (new := rows_like(len(ids), *self.kind(name)))})
            plain[name] = plain.get(name, self.blank(name, count, *KINDS[name])).clone()
            plain[name][ids] = new
        elif step == "add_column" and name not in plain:
            frame.add_column(name, KINDS[name])
            plain[name] = self.blank(name, count, *KINDS[name])
        elif step in ("add_rows", "append"):
            more = {name: rows_like(number, *self.kind(name))} if step == "append" else {}
            frame.append(more) if more else frame.add_rows(number)
            for key in {*plain, *more}:
                parts = zip((plain, more), (count, number))
                plain[key] = torch.cat(
                    [p.get(key, self.blank(key, n, *self.kind(key))) for p, n in parts]
                )
            self.count += number
        elif step == "initializer":
            self.fill[key := name if number % 2 else None] = number
            frame.set_initializer(Full(number), key)
        elif step in ("clone", "deep"):
            self.frame = frame.clone(deep=step == "deep")
        elif step == "pickle":
            self.frame = pickle.loads(pickle.dumps(frame))
        elif step == "device":
            self.frame = frame.to("cpu")


class Full:
    def __init__(self, value):
        self.value = value

    def __call__(self, shape, dtype, device):
        return torch.full(shape, self.value, dtype=dtype, device=device)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.sampled_from("abc"), st.integers(0, 7)), max_size=14
    ),
    st.booleans(),
)
def test_any_sequence_equals_plain_tensors(steps, stored):
    torch.manual_seed(0)
    both, history = Both(stored), []
    for step in steps:
        history.append((copy.copy(both.frame), {k: v.clone() for k, v in both.plain.items()}))
        both.step(*step)
    assert both.frame.num_rows == both.count
    for frame, plain in [
        (both.frame, both.plain),
        *history,
    ]:  # no step has changed an earlier frame
        assert frame.schemes == {k: (v.shape[1:], v.dtype) for k, v in plain.items()}
        assert_close(dict(frame), plain, rtol=0, atol=0)


def test_the_first_read_does_one_gather_one_transfer_and_one_cast():
    used, unused, copies = Counting(torch.randn(9, 2).half()), Counting(torch.randn(9)), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs):
            out = function(*args, **(kwargs or {}))
            if "_to_copy" in str(function):
                copies.append((out.device.type, out.dtype))
            return out

    frame = lg.Frame({"x": used, "y": unused}).select([8, 2, 5]).float().select([2, 0])
    frame = frame.to("meta").double()
    assert not used.reads
    with Watch():
        assert frame["x"] is frame["x"]
    assert (used.reads, unused.reads) == ([[5, 8]], [])
    assert copies == [("meta", torch.float16), ("meta", torch.float64)]


def test_gradients_pass_through_edits():
    old, new = torch.ones(3, 2, requires_grad=True), torch.ones(1, 2, requires_grad=True)
    frame = lg.Frame({"h": old})
    frame.update_rows([1], {"h": new})
    frame.add_rows(1)
    frame.select([1, 1, 2, 3]).double()["h"].sum().backward()
    assert (old.grad[:, 0].tolist(), new.grad.tolist()) == ([0, 0, 1], [[2, 2]])


def test_clones_and_pickles_hold_what_they_should():
    frame = lg.Frame({"x": (x := torch.randn(10_000, 8))})
    assert frame.clone()["x"] is x
    assert frame.clone(deep=True)["x"].data_ptr() != x.data_ptr()
    for part in (frame.select([3, 4]), frame.head(2), lg.Frame({"x": x[:2]})):
        assert len(pickle.dumps(part)) < 1000
        assert_close(copy.deepcopy(part)["x"], part["x"])


def test_edits_leave_the_graph_alone():
    graph = homogeneous()
    frame, before = graph.node_features(), graph.node_features()["x"].clone()
    frame.update_rows([0], {"x": torch.zeros(1, 6)})
    frame.add_rows(1)
    assert_close(graph.node_features()["x"], before)


def test_streams_are_recorded_on_rows_and_ids():
    frame, seen = lg.Frame({"x": torch.ones(4)}).select([1]), []
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.Tensor, "record_stream", lambda t, s: seen.append((len(t), s))),
    ):
        frame.record_stream("stream")
    assert seen == [(4, "stream"), (1, "stream")]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda f: f.update(z=torch.ones(3)), "has 3 rows, but the frame has 2"),
        (lambda f: f.update(z=[1, 2]), "takes a tensor"),
        (lambda f: f.append({"y": torch.ones(1), "x": torch.ones(1, 4)}), r"\(4,\).* but .*\(3,\)"),
        (lambda f: f.update_rows([0], {"x": torch.ones(1, 3).double()}), "float64.* but .*float32"),
        (lambda f: f.update_rows([0], {"x": torch.ones(2, 3)}), "2 rows, but 1 are"),
        (lambda f: f.update_rows([0, 0], {"x": torch.ones(2, 3)}), "a row twice"),
        (lambda f: f.select([2]), "row 2 is out of range"),
        (lambda f: f.select([True]), "a mask of 2 booleans"),
        (lambda f: f.add_column("x", ((), torch.half)), "has 'x' already"),
        (lambda f: f.to(torch.int32), "floating dtypes"),
        (lambda f: (f.set_initializer(lambda *_: torch.ones(9)), f.add_rows(1)), r"shape \(9,\)"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(edit, message):
    frame = lg.Frame({"x": torch.ones(2, 3)})
    with pytest.raises(lg.InputError, match=message):
        edit(frame)
    assert_close(dict(frame), {"x": torch.ones(2, 3)})
    assert frame.num_rows == 2


def test_an_empty_frame_takes_its_first_columns_rows_and_autograd_can_follow_a_plain_read():
    frame = lg.Frame()
    frame["x"] = torch.ones(3, requires_grad=True)
    part = frame.select([0, 1])
    with torch.no_grad():
        assert part["x"].sum() == 2
    assert (frame.num_rows, part["x"].requires_grad) == (3, True)
