"""The real loader against the model of streams."""

import ast
import itertools
from unittest import mock

import pytest
import torch

import lightning_gnn as lg
from lightning_gnn.features import pinning
from lightning_gnn.features.transfer import DeviceTransfer
from lightning_gnn.kernels.device import InterpretedDevice
from lightning_gnn.kernels.selftest import triton_problem
from lightning_gnn.placement import placing
from tests.features.stream_model import Hazard, StreamModel
from tests.features.test_tiers import stored
from tests.gpu import checks
from tests.helpers import REPO, datamodule, heterogeneous, homogeneous, shop_spec

pytestmark = checks.interpreted
ORDERING = ("wait", "block_until", "guard", "drain")
SITES = [
    (str(path), node.lineno)
    for folder in ("kernels", "features", "sampling", "loading", "nn")
    for path in sorted((REPO / "lightning_gnn" / folder).rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ORDERING
]


def train(model, graph, placement, **options):
    """Copies all of each batch on the compute stream, which lags as far as it may."""
    assert triton_problem(InterpretedDevice(torch.device("cpu"))) is None
    options = {"fanouts": [3, -1], "batch_size": 4, "task": lg.NodeTask(train=range(12)), **options}
    expected = list(datamodule(graph, **options).train_dataloader())
    data, copies = datamodule(graph, placement=placement, device="cuda", **options), []
    step_ends = []  # in the compute stream's queue
    with mock.patch.object(placing, "open_device", lambda _: model), model.use(None):
        try:
            for batch in data.train_dataloader():
                # The queue keeps the memory of each batch that a step has yet to read.
                if sum(end > model.compute.done for end in step_ends) > 1:
                    raise Hazard("the host ran several steps ahead of the device")
                copies.append([tensor.clone() for tensor in checks.every_tensor(batch)])
                for tensor in batch.added().values():
                    tensor.clone()
                step_ends.append(len(model.compute.queue))
            model.run([model.record()])
            # Some loading is left in flight, for the hit rate or the closing to wait for.
            next(iter(data.train_dataloader()))
            data._iterators.pause()
            assert placement.cache_bytes is None or 0 < data.cache_hit_rate < 1
        finally:
            data.teardown()
    model.finish()
    assert not model.registered
    for found, batch in zip(copies, expected, strict=True):
        checks.assert_same(found, checks.every_tensor(batch))


@pytest.fixture(autouse=True)
def _own_pins(monkeypatch):
    monkeypatch.setattr(pinning, "_pins", {})
    monkeypatch.setattr(pinning, "_IN_PLACE_BYTES", 0)


@pytest.mark.parametrize("placement", checks.PLACEMENTS, ids=repr)
def test_no_placement_has_a_hazard(placement):
    train(StreamModel(), homogeneous(), placement)


@pytest.mark.parametrize(
    "options", [{"overlap": False}, {"prefetch": 3, "edge_features": ["x"]}, {"node_features": []}]
)
def test_nor_has_a_heterogeneous_graph(options):
    train(StreamModel(), heterogeneous(), lg.Placement("pinned", "pinned"), **options)


def test_nor_has_a_stored_graph(tmp_path):
    train(StreamModel(), lg.build_dataset(shop_spec(tmp_path)), lg.Placement("pinned", "pinned"))


@pytest.mark.parametrize("site", SITES, ids=lambda site: f"{site[0].rpartition('/')[2]}:{site[1]}")
def test_each_wait_and_guard_is_needed(site):
    for placement in (lg.Placement("device", "pinned"), lg.Placement("device", "pinned", 1500)):
        try:
            train(model := StreamModel(ignored=site), homogeneous(), placement)
        except (Hazard, AssertionError, IndexError, RuntimeError):
            assert site in model.sites
            return
    pytest.fail("nothing went wrong without it")


def test_without_back_pressure_the_host_runs_ahead(monkeypatch):
    monkeypatch.setattr(DeviceTransfer, "hold_back", lambda _: None)
    with pytest.raises(Hazard, match="several steps ahead"):
        train(StreamModel(), homogeneous(), lg.Placement("device", "device"))


def test_all_the_sites_were_found():
    train(model := StreamModel(), homogeneous(), lg.Placement("device", "pinned", 1500))
    assert model.sites == set(SITES) and len(SITES) >= len(ORDERING)


@pytest.mark.parametrize("graph", [homogeneous, heterogeneous])
@pytest.mark.parametrize("fanouts", [[2], [-1, 2, -1]])
def test_the_loader_waits_once_a_hop_and_the_training_thread_once_a_step(graph, fanouts):
    model, placement = StreamModel(), lg.Placement("device", "pinned")
    data = datamodule(graph(), fanouts, 4, task=lg.NodeTask(val=range(12)), placement=placement)
    with mock.patch.object(placing, "open_device", lambda _: model), model.use(None):
        assert triton_problem(InterpretedDevice(torch.device("cpu"))) is None
        assert data.placement_summary.startswith("GPU sampling")
        model.host_waits.clear()
        list(itertools.chain(*map(checks.every_tensor, data.val_dataloader())))
        data.teardown()
    assert model.host_waits.count("MainThread") == 1  # for the first step, before the third
    assert len(model.host_waits) == 1 + 3 * len(fanouts)


@pytest.mark.parametrize(
    "options",
    [
        {"task": lg.LinkTask(train=range(8), val=range(99, 200)), "fanouts": [2]},
        {"sampler": lg.LaborSampler([2])},
        {"before_fetch": lambda batch: setattr(batch, "rows", lg.Fetch("x", [1, 2]))},
    ],
    ids=["link", "labor", "transform"],
)
@pytest.mark.filterwarnings("ignore:Workers and transforms")
def test_nor_have_other_tasks_samplers_and_stages(options):
    train(StreamModel(), homogeneous(), lg.Placement(features="pinned"), **options)


def test_nor_have_compact_features_on_disk(tmp_path):
    train(StreamModel(), stored(tmp_path, "int8")[0], lg.Placement("device", "disk", 100, 999))
