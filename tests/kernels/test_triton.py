"""The Triton kernels without a GPU: under the interpreter, and compiled ahead of time."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_gnn as lg
from lightning_gnn.kernels.device import Device, open_device
from lightning_gnn.kernels.selftest import triton_problem
from tests.gpu import checks
from tests.helpers import REPO, datamodule, heterogeneous, homogeneous
from tests.processes import environment, run

pytestmark = checks.interpreted


@pytest.fixture
def gpu():
    return open_device(torch.device("cpu"))


@pytest.mark.parametrize("width", [np.int32, np.int64])
@pytest.mark.parametrize("case", checks.DEGREES)
def test_sampling(gpu, case, width):
    checks.check_sampling(gpu, checks.DEGREES[case][:1100], width)


@pytest.mark.parametrize("sizes", [(0, 0), (1,), (0, 5, 0), (100, 3000, 7)])
@pytest.mark.parametrize("num_nodes", [1, 50, 100_000])
def test_deduplication(gpu, sizes, num_nodes):
    checks.check_compact(gpu, sizes, num_nodes)


@pytest.mark.parametrize("count", [0, 1, 1500])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_bucketing(gpu, count, size):
    checks.check_buckets(gpu, count, size)


@pytest.mark.parametrize(("dtype", "shape"), checks.ROWS)
def test_gather(gpu, dtype, shape):
    checks.check_gather(gpu, dtype, shape)


def test_offsets_past_2_to_the_31(gpu, tmp_path):
    from lightning_gnn.kernels.cuda.backend import TritonKernels
    from lightning_gnn.kernels.interface import Draw, Ids

    size = 2**31 + 100
    indices = np.asarray(np.memmap(tmp_path / "indices", np.int32, "w+", shape=size))
    indices[-3:] = [7, 8, 9]
    kernels, frontier = TritonKernels(gpu, torch.from_numpy), Ids.of(torch.tensor([1]))
    indptr, key = np.array([0, size - 3, size]), np.uint64(5)
    drawn = kernels.sample_neighbors(indptr, indices, frontier, Draw(2, False, key)).finish(2)
    assert (drawn.positions - size + 10).tolist() == drawn.neighbors.tolist()
    rows = torch.from_numpy(indices).view(-1, 4)
    assert kernels.take(rows, torch.tensor([len(rows) - 1]).int()).tolist() == [[0, 7, 8, 9]]


@pytest.mark.parametrize("degrees", [[], [0, 0], [0, 3, 0, 11, 1], [2, 300], [1, 2] * 40])
@pytest.mark.parametrize(
    ("width", "dtype"), [(1, torch.float64), (131, torch.float32), (8, torch.float16)]
)
def test_aggregation(gpu, degrees, width, dtype):
    checks.check_aggregation(gpu, degrees, width, dtype)


@pytest.fixture
def launches(monkeypatch):
    """All that Triton would specialise a compilation on, for each launch."""
    seen, launch = [], Device.launch

    def spy(self, kernel, grid, *args, **options):
        free = kernel.kwargs["do_not_specialize_on_alignment"]
        types, aligned = {}, []
        for name, value in zip(kernel.arg_names, args):
            if isinstance(value, torch.Tensor):
                types[name] = str(value.dtype).removeprefix("torch.")
                aligned += [name] * (name not in free and value.data_ptr() % 16 == 0)
            else:
                types[name] = type(value).__name__
        seen.append(json.dumps([kernel.fn.__module__, kernel.fn.__name__, types, aligned, options]))
        launch(self, kernel, grid, *args, **options)

    monkeypatch.setattr(Device, "launch", spy)
    return seen


@pytest.mark.parametrize(("layer", "graph"), [("sage", homogeneous), ("gcn", heterogeneous)])
def test_a_whole_fit_runs_through_the_kernels(gpu, launches, layer, graph):
    assert triton_problem(gpu) is None
    launches.clear()
    found = checks.fit(graph(), layer, lg.Placement("device", "pinned", 1500))
    assert {"choose_edges", "relabel", "copy_rows", "sum_rows"} <= {
        json.loads(k)[1] for k in launches
    }
    checks.assert_same_fit(found, checks.fit(graph(), layer))


def test_other_batch_sizes_need_no_new_compilation(launches):
    def step(batch_size):
        data = datamodule(
            homogeneous(), batch_size=batch_size, placement=lg.Placement("device", "device")
        )
        lg.nn.GNN(data.schema, hidden_size=8)(next(iter(data.val_dataloader()))).sum().backward()

    step(5)
    first = set(launches)
    for batch_size in (1, 2, 16, 17):
        step(batch_size)
    assert set(launches) == first


def test_every_kernel_compiles_for_sm_80_and_sm_90(gpu, launches, tmp_path):
    for width in (np.int32, np.int64):
        checks.check_sampling(gpu, checks.DEGREES["isolated nodes"], width)
    checks.check_races(gpu, [9])
    checks.check_orders(gpu, [9], draws=[(3, False)])
    checks.check_compact(gpu, (3, 4), 5)
    checks.check_buckets(gpu, 5, 3)
    for dtype, shape in checks.ROWS[:5:2]:
        checks.check_gather(gpu, dtype, shape)
    for dtype in (torch.float16, torch.float64):
        checks.check_aggregation(gpu, [1, 2], 100, dtype)
    checks.check_attention(gpu, [1, 2], 8, torch.bfloat16, shared=True)
    for features in ("pinned", "mapped"):
        next(
            iter(
                datamodule(
                    homogeneous(), [], placement=lg.Placement("mapped", features, 1500)
                ).val_dataloader()
            )
        )
    Path("launches.json").write_text(f"[{','.join(sorted(set(launches)))}]")
    env = environment(TRITON_CACHE_DIR=str(tmp_path / "triton"), TRITON_DISABLE_LINE_INFO="1")
    _, output = run(
        sys.executable, "-m", "tests.kernels.compile_ahead", "launches.json", env=env, timeout=500
    )
    compiled = json.loads(output.splitlines()[-1])
    sources = "".join(path.read_text() for path in REPO.glob("lightning_gnn/kernels/cuda/*.py"))
    for capability in (80, 90):
        assert len({c["name"] for c in compiled if c["sm"] == capability}) == sources.count(
            "\n@kernel("
        )
    assert all(c["cubin"] > 0 and c["variants"] == 1 for c in compiled)
    # Rows of 400 bytes at an aligned address are read 16 bytes at a time.
    wide = [c for c in compiled if c["name"] == "copy_rows" and c["width"] == 100]
    assert wide and all(c["wide_loads"] for c in wide)


def test_attention_that_fails_its_first_check_gives_way_to_torch(gpu, monkeypatch):
    from lightning_gnn.kernels.cuda import attention as kernels
    from lightning_gnn.nn import attention

    assert attention._has_working_kernels(gpu)
    monkeypatch.setattr(attention, "_problems", {})
    monkeypatch.setattr(kernels, "backward", None)
    graph = homogeneous()
    gnn = lg.nn.GNN(graph.schema, "gat", hidden_size=4)
    data = datamodule(graph, placement=lg.Placement("mapped", "device"))
    with pytest.warns(UserWarning, match="Triton's attention failed"):
        found = gnn(next(iter(data.val_dataloader())))
    torch.testing.assert_close(found, gnn(next(iter(datamodule(graph).val_dataloader()))))
