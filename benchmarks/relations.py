"""One small graph, whose edges are dealt into any number of relations."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from workload import RELATIONS_WIDTH, list_column

NODES = 20_000
EDGES = 200_000


def write_tables(folder: Path, relations: int) -> Path:
    """Write the graph as Parquet, unless it is there. Returns the path of its spec."""
    spec = folder / "graph.yaml"
    if spec.exists():
        return spec
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    nodes = {
        "id": np.arange(NODES),
        "x": list_column(rng.standard_normal((NODES, RELATIONS_WIDTH), np.float32)),
        "label": rng.integers(0, RELATIONS_WIDTH, NODES),
        "split": np.full(NODES, "train"),
    }
    pq.write_table(pa.table(nodes), folder / "nodes.parquet")
    item = {"files": "nodes.parquet", "id": "id", "features": ["x"]}
    item |= {"label": "label", "split": "split"}

    src, dst = rng.integers(0, NODES, (2, EDGES))
    edges = {}
    for number in range(relations):
        name = f"r{number:03}"
        table = pa.table({"a": src[number::relations], "b": dst[number::relations]})
        pq.write_table(table, folder / f"{name}.parquet")
        edges[name] = {
            "files": f"{name}.parquet",
            "src": {"type": "item", "column": "a"},
            "dst": {"type": "item", "column": "b"},
        }
    spec.write_text(yaml.safe_dump({"nodes": {"item": item}, "edges": edges}))
    return spec
