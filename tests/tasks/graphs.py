"""Graphs whose edges have reverses, and plain-Python views of batches."""

import torch

import lightning_gnn as lg
from tests.helpers import random_edges, typed

EDGE = ("node", "edge", "node")
BUYS, BOUGHT = ("user", "buys", "item"), ("item", "bought_by", "user")
VIEWS, SIMILAR = ("user", "views", "item"), ("item", "similar", "item")


def tensors(kind, seed=0):
    """Arguments for `from_tensors`, the target relation, its reverse, and each edge's reverse id.

    Both kinds have parallel edges.
    """
    g = torch.Generator().manual_seed(seed)
    if kind == "homogeneous":
        counts, half = {"node": 40}, random_edges(38, 38, 70, g)
        half = torch.cat([half, half[:, :6]], 1)
        edges, target, reverse = {EDGE: torch.cat([half, half.flip(0)], 1)}, EDGE, EDGE
        reverse_ids = torch.arange(152).roll(76)
    else:
        counts, buys = {"item": 25, "user": 30}, random_edges(30, 25, 110, g)
        order, target, reverse = torch.randperm(110, generator=g), BUYS, BOUGHT
        edges = {BUYS: buys, BOUGHT: buys.flip(0)[:, order], SIMILAR: random_edges(25, 25, 60, g)}
        edges[VIEWS] = torch.cat([buys[:, :30], random_edges(30, 25, 30, g)], 1)
        reverse_ids = order.argsort()
    arguments = {
        "edge_index": edges,
        "num_nodes": counts,
        "x": {t: torch.randn(n, 4, generator=g) for t, n in counts.items()},
        "y": {target[2]: torch.randint(3, (counts[target[2]],), generator=g)},
        "edge_features": {r: torch.randn(e.shape[1], 2, generator=g) for r, e in edges.items()},
        "edge_y": {r: torch.randint(3, (e.shape[1],), generator=g) for r, e in edges.items()},
    }
    return arguments, target, reverse, reverse_ids


def linked(kind, **more):
    return lg.Graph.from_tensors(**tensors(kind)[0], **more)


def collection(count=30):
    """Rings and paths, labelled by which they are."""
    from torch_geometric.data import Data

    graphs = []
    for i in range(count):
        size = 3 + i % 5
        src = torch.arange(size - i % 2)
        pairs = torch.stack([src, (src + 1) % size])
        pairs = torch.cat([pairs, pairs.flip(0)], 1)
        x = torch.randn(size, 3, generator=torch.Generator().manual_seed(i))
        graphs.append(Data(x, pairs, pairs.T.float(), torch.tensor([i % 2])))
    return graphs


def pairs_of(batch, relation):
    """(source id, destination id, label, seed's position) for each pair."""
    ids = typed(batch.output_ids, relation)
    rows, labels, seed = (
        typed(part, [relation])[relation]
        for part in (batch.pairs, batch.pair_labels, batch.pair_seed)
    )
    parts = (ids[relation[0]][rows[0]], ids[relation[2]][rows[1]], labels, seed)
    return list(zip(*(part.tolist() for part in parts)))


def labelled_pairs(loader, relation, label):
    return [(a, b) for batch in loader for a, b, y, _ in pairs_of(batch, relation) if y == label]


def carried(batch, relation):
    """The (source, destination) ids of each edge of any hop."""
    found = []
    for block in batch.blocks:
        ids = typed(block.edge_ids, [relation])[relation]
        found += zip(*(end.tolist() for end in batch.graph.find_edges(ids, relation)))
    return found
