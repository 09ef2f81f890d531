"""The standard workload: a generated graph of ogbn-products' size, and how it is trained."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

NODES = 2_449_029
UNDIRECTED_EDGES = 60_000_000
TRAIN_SEEDS = 196_615
FEATURES = 100
CLASSES = 47
COMMUNITY = 2_000
INSIDE = 0.8
BATCH_SIZE = 1024
FANOUTS = [10, 10, 10]
LINK_FANOUTS = [10, 10]
SHADOW_FANOUTS = [10, 10]
TYPED_FANOUTS = [5, 5, 5]  # for each of the two relations that lead to a type
SHOP_FANOUTS = [16, 16, 16]
RELATIONS_FANOUTS = [5, 5]
RELATIONS_WIDTH = 32  # of the features and of each layer
LINK_POSITIVES = 200 * BATCH_SIZE  # in an epoch of a peer
HIDDEN = 256

_SPEC = """\
nodes:
  item: {files: nodes.parquet, id: id, features: [x], label: label, split: split}
edges:
  link:
    files: edges.parquet
    src: {type: item, column: a}
    dst: {type: item, column: b}
    undirected: true
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=float, default=1, help="of the graph's nodes and edges")
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "work")
    parser.add_argument("--envs", type=Path, default=Path(__file__).parent / "work" / "envs")


def prepare(args: argparse.Namespace, name: str = "dataset", **options: Any) -> Any:
    """The workload as a built Graph."""
    import lightning_gnn as lg  # not at the top: the peers' environments import this file too

    folder = args.work / f"scale-{args.scale:g}"
    return lg.build_dataset(write_tables(folder / "tables", args.scale), folder / name, **options)


def prepare_typed(args: argparse.Namespace) -> Any:
    """The same graph, with even and odd ids as two node types and four relations between them."""
    import torch
    from torch_geometric.data import HeteroData

    import lightning_gnn as lg

    root = args.work / f"scale-{args.scale:g}" / "typed"
    if (root / "current-build.json").exists():
        return lg.Graph.open(root)
    graph, data, names = prepare(args), HeteroData(), ("even", "odd")
    pairs = torch.stack(graph.find_edges(np.arange(graph.num_edges())))
    for i, name in enumerate(names):
        data[name].x = graph.node_features()["x"][i::2]
        for j, other in enumerate(names):
            own = pairs[:, (pairs[0] % 2 == i) & (pairs[1] % 2 == j)]
            data[name, f"{name}_{other}", other].edge_index = own // 2
    train = torch.zeros(graph.num_nodes(), dtype=torch.bool).index_fill(0, graph.split("train"), 1)
    data["even"].y, data["even"].train_mask = graph.labels()[::2], train[::2]
    return lg.build_dataset(data, root)


def generate(scale: float) -> dict[str, np.ndarray]:
    """Each undirected edge once, as `a` and `b`; and `id`, `x`, `label` and `train` by node."""
    rng = np.random.default_rng(0)
    nodes, edges = round(NODES * scale), round(UNDIRECTED_EDGES * scale)
    # Nodes are generated in community order, and `ids` shuffles them.
    ids = rng.permutation(nodes)
    bounds = np.concatenate([[0], np.cumsum(rng.lognormal(sigma=1.2, size=nodes))])
    degree, pairs = np.zeros(nodes, np.int64), []

    def by_weight(points: np.ndarray) -> np.ndarray:
        return np.minimum(np.searchsorted(bounds, points, side="right") - 1, nodes - 1)

    for start in range(0, edges, 5_000_000):
        count = min(5_000_000, edges - start)
        a = by_weight(np.sort(rng.random(count)) * bounds[-1])
        inside, first = rng.random(count) < INSIDE, a // COMMUNITY * COMMUNITY
        low = np.where(inside, bounds[first], 0)
        high = np.where(inside, bounds[np.minimum(first + COMMUNITY, nodes)], bounds[-1])
        b = by_weight(low + rng.random(count) * (high - low))
        a, b = a[a != b], b[a != b]
        degree += np.bincount(a, minlength=nodes) + np.bincount(b, minlength=nodes)
        order = rng.permutation(len(a))
        pairs.append((ids[a[order]], ids[b[order]]))

    train = np.zeros(nodes, bool)
    train[rng.choice(nodes, round(TRAIN_SEEDS * scale), False, degree / degree.sum())] = True
    label = np.arange(nodes) // COMMUNITY % CLASSES
    x = rng.standard_normal((nodes, FEATURES), np.float32)
    x[np.arange(nodes), label] += 1
    a, b = map(np.concatenate, zip(*pairs))
    return {"a": a, "b": b, "id": ids, "x": x, "label": label, "train": train}


def list_column(rows: np.ndarray) -> Any:
    import pyarrow as pa

    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def write_tables(folder: Path, scale: float, sparse: bool = False) -> Path:
    """Write the graph as Parquet, unless it is there. Returns the path of its spec."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    spec = folder / "graph.yaml"
    if spec.exists():
        return spec
    folder.mkdir(parents=True, exist_ok=True)
    data = generate(scale)
    for key in ("a", "b", "id") if sparse else ():
        data[key] = data[key] * np.int64(0x1E3779B97F4A7C15)  # odd, so ids stay distinct
    pq.write_table(pa.table({"a": data["a"], "b": data["b"]}), folder / "edges.parquet")
    table = {
        "id": data["id"],
        "x": list_column(data["x"]),
        "label": data["label"],
        "split": pa.array(np.full(len(data["id"]), "train"), mask=~data["train"]),
    }
    pq.write_table(pa.table(table), folder / "nodes.parquet", row_group_size=100_000)
    spec.write_text(_SPEC)
    return spec
