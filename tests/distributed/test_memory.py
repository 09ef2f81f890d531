from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import lightning_gnn as lg
from tests.helpers import datamodule, homogeneous, predictor, simple_spec, trainer, write_spec
from tests.processes import run_ranks


def proportional_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def growth(size, folder):
    """Memory after an epoch over every row of the dataset, less that after an empty job."""
    sizes = []
    for source in (homogeneous(), folder / "root"):
        data = datamodule(source, [1], 100)
        trainer(devices=size, strategy="ddp").fit(predictor(data), data)
        assert data.graph.node_features()["x"].sum().isfinite()
        torch.distributed.barrier()
        sizes.append(proportional_bytes())
        torch.distributed.barrier()
    return sizes[1] - sizes[0]


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="needs Linux")
def test_four_ranks_share_one_copy_of_the_graph(tmp_path):
    count, width = 100_000, 1000
    x = pa.FixedSizeListArray.from_arrays(np.ones(count * width, np.float32), width)
    node = {"files": "nodes.parquet", "features": "x", "label": "y", "split": {"test": 0.9}}
    table = {"id": np.arange(count), "x": x, "y": np.arange(count) % 3}
    spec = write_spec(tmp_path, simple_spec(node), nodes_parquet=table, edges_csv="a,b\n0,1\n")
    lg.build_dataset(spec, tmp_path / "root")
    assert 0.9 < sum(run_ranks(growth, 4, tmp_path)) / (4 * count * width) < 1.3
