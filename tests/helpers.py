"""Small graphs, and ways to run and compare things."""

import hashlib
import threading
from pathlib import Path
from unittest import mock

import lightning as L
import torch
import yaml

import lightning_gnn as lg
from lightning_gnn.loading.prefetch import THREAD_NAME

REPO = Path(__file__).parents[1]
CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")
TAGS, WRITTEN = ("tag", "tags", "paper"), ("paper", "written_by", "author")
EMPTY, UNREACHED = ("author", "reviews", "paper"), ("paper", "appears_in", "venue")


def random_edges(num_src, num_dst, count, generator):
    return torch.stack(
        [torch.randint(n, (count,), generator=generator) for n in (num_src, num_dst)]
    )


def homogeneous(nodes=200, edges=1200, train=50, val=23, seed=0, **more):
    """The last ten nodes are isolated."""
    g = torch.Generator().manual_seed(seed)
    order = torch.randperm(nodes, generator=g)
    arguments = {
        "x": torch.randn(nodes, 6, generator=g),
        "y": torch.randint(3, (nodes,), generator=g),
        "edge_features": torch.randn(edges, 2, generator=g),
        "train": order[:train],
        "val": order[train : train + val],
        "test": order[-31:],
    }
    pairs = random_edges(nodes - 10, nodes - 10, edges, g)
    return lg.Graph.from_tensors(pairs, **{**arguments, **more})


def heterogeneous(train=37, seed=0, **more):
    """Has a featureless type that no relation leads to, and empty, rare and useless relations."""
    g = torch.Generator().manual_seed(seed)
    counts = {"paper": 90, "author": 50, "tag": 7, "venue": 4}
    sizes = {CITES: 300, WRITES: 200, WRITTEN: 200, TAGS: 3, EMPTY: 0, UNREACHED: 90}
    order = torch.randperm(90, generator=g)
    arguments = {
        "num_nodes": counts,
        "x": {t: torch.randn(counts[t], n, generator=g) for t, n in (("paper", 5), ("author", 3))},
        "y": {"paper": torch.randint(3, (90,), generator=g)},
        "edge_features": {r: torch.randn(n, 2, generator=g) for r, n in sizes.items()},
        "train": {"paper": order[:train]},
        "val": {"paper": order[train : train + 11]},
        "test": {"paper": order[-19:]},
    }
    pairs = {r: random_edges(counts[r[0]], counts[r[2]], n, g) for r, n in sizes.items()}
    return lg.Graph.from_tensors(pairs, **{**arguments, **more})


def many_relations(count=12, seed=0, **more):
    """Relations of very different sizes among three types. A fourth type only sends."""
    g = torch.Generator().manual_seed(seed)
    counts = {"b": 40, "a": 30, "c": 3, "d": 5}
    sizes = [200, 0, 7, 60, 1, 90]
    relations = [("abcd"[i % 4], f"r{i}", "abc"[i // 2 % 3]) for i in range(count)]
    pairs = {
        r: random_edges(counts[r[0]], counts[r[2]], sizes[i % 6], g)
        for i, r in enumerate(relations)
    }
    arguments = {
        "num_nodes": counts,
        "x": {t: torch.randn(counts[t], n, generator=g) for t, n in zip("abd", (5, 3, 2))},
        "y": {"b": torch.randint(3, (40,), generator=g)},
        "train": {"b": range(24)},
        "val": {"b": range(24, 32)},
        "test": {"b": range(32, 40)},
    }
    return lg.Graph.from_tensors(pairs, **{**arguments, **more})


GRAPHS = {"homogeneous": homogeneous, "heterogeneous": heterogeneous}


def datamodule(graph, fanouts=(3, 2), batch_size=8, **options):
    options.setdefault(
        "sampler", lg.NeighborSampler(fanouts, replace=options.pop("replace", False))
    )
    return lg.GraphDataModule(graph, batch_size=batch_size, **options)


def predictor(data, layer="sage", **options):
    torch.manual_seed(0)
    options = {"hidden_size": 8, "num_layers": data.sampler.num_hops, "heads": 2, **options}
    options.setdefault("featureless", "embedding")  # whose gradients the tests can compare
    return lg.NodePredictor(data.schema, layer, **options)


def trainer(**options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})


def typed(value, keys):
    """A batch's attribute as a dict, for either kind of graph."""
    return value if isinstance(value, dict) else dict.fromkeys(keys, value)


def batch_tensors(batch):
    values = [batch.seeds, batch.y, batch.input_ids, batch.x]
    for block in batch.blocks:
        values += [block.src_ids, block.dst_ids, block.edge_ids, block.edge_index]
        values += [frame["x"] for frame in typed(block.edge_features, "_").values() if "x" in frame]
    return [t for value in values for t in typed(value, "_").values() if t is not None]


def batch_hash(batch):
    return hashlib.sha256(repr([t.tolist() for t in batch_tensors(batch)]).encode()).hexdigest()


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME)]


class Recorder(L.Callback):
    def __init__(self):
        self.batches, self.seeds = [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append((trainer.current_epoch, index, batch_hash(batch)))
        self.seeds.append([s for ids in typed(batch.seeds, "_").values() for s in ids.tolist()])


def write_spec(folder, spec, **files):
    """`nodes_csv="..."` writes nodes.csv; a dict of columns is written as Parquet."""
    import pyarrow as pa  # not at the top: the GPU tests run without it
    import pyarrow.parquet as pq

    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / ".".join(name.rsplit("_", 1))
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder / "graph.yaml"


def simple_spec(node=None, edge=None):
    """One type "n" in nodes.csv, and one relation "e" from column a to b of edges.csv."""
    ends = {"src": {"type": "n", "column": "a"}, "dst": {"type": "n", "column": "b"}}
    return {
        "nodes": {"n": {"files": "nodes.csv", "id": "id", **(node or {})}},
        "edges": {"e": {"files": "edges.csv", **ends, **(edge or {})}},
    }


def shop_spec(folder, labels=("cheap", "dear"), shops=5, items=40):
    """Items with features and text labels, sold in featureless shops."""
    splits = ("train", "train", "val", "test")
    nodes = "".join(f"i{i},{i % 7},{labels[i % 2]},{splits[i // 2 % 4]}\n" for i in range(items))
    edges = "".join(f"s{i % shops},i{i}\n" for i in range(items))
    spec = simple_spec(
        {"features": ["f"], "label": "y", "split": "split"},
        {"src": {"type": "shop", "column": "a"}, "reverse": "sold_in"},
    )
    spec["nodes"]["shop"] = {}
    return write_spec(folder, spec, nodes_csv="id,f,y,split\n" + nodes, edges_csv="a,b\n" + edges)


def load_builder(folder):
    with mock.patch("lightning_gnn.builder.dataset.in_child", lambda work: work()):
        spec = yaml.safe_load(shop_spec(folder).read_text())
        spec["edges"]["e"] |= {"split": {"val": 1}, "positives": {"files": "edges.csv"}}
        lg.build_dataset(write_spec(folder, spec), folder / "root", partitions=2, progress=False)
