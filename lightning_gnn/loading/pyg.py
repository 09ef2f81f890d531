"""A batch as PyG's loaders give it."""

from typing import Any

import torch
from torch import Tensor

from lightning_gnn.features.column import Column
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.sampling.loop import Subgraph
from lightning_gnn.tasks.seeds import GRAPHS, Seeds

_PYG_NAMES = {"x": "edge_attr"}


def merge_blocks(graph: Graph, subgraph: Subgraph, seeds: Seeds, global_batch_size: int) -> Any:
    """Each node keeps the edges of the hop that first expanded it, since PyG expands it once."""
    try:
        from torch_geometric.data import Data, HeteroData
    except ImportError as error:
        raise ImportError("to_pyg() needs PyG: pip install torch-geometric") from error

    homogeneous = graph.schema.is_homogeneous
    data = Data() if homogeneous else HeteroData()
    hops = subgraph.blocks[::-1]
    # Blocks share their local numbering, as each one's nodes are a prefix of the next one's.
    # A repeated seed takes a row for each time, so `rows` lists the local id of each merged row.
    rows, first_row, bounds = {}, {}, {}
    for name, nodes in subgraph.inputs.items():
        local = torch.arange(len(nodes.ids), device=nodes.ids.device)
        distinct = subgraph.output_counts[name]
        repeats = subgraph.output_rows.get(name)
        rows[name] = local if repeats is None else torch.cat([repeats, local[distinct:]])
        merged = torch.arange(len(rows[name]), device=local.device)
        first_row[name] = local.scatter_reduce(0, rows[name], merged, "amin", include_self=False)
        extra = len(rows[name]) - len(local)
        bounds[name] = [0, distinct + extra, *(len(b.sources[name].ids) + extra for b in hops)]

        store = data if homogeneous else data[name]
        for key, values in nodes.features.items():
            store[key] = values if repeats is None else values[rows[name]]
        store.n_id, store.num_nodes = nodes.ids[rows[name]], len(rows[name])
        store.num_sampled_nodes = [b - a for a, b in zip(bounds[name], bounds[name][1:])]
        if (label := graph.labels(name)) is not None:
            store.y = Column(label, store.n_id.cpu(), device=local.device).read()
        if name in seeds.ids:
            store.batch_size, store.global_batch_size = len(seeds.ids[name]), global_batch_size
        if name in seeds.graph_index:
            store.batch = seeds.graph_index[name]
    if GRAPHS in seeds.ids:
        data.y, data.global_batch_size = seeds.labels.get(GRAPHS), global_batch_size
        data.num_graphs = len(seeds.ids[GRAPHS])

    for relation in graph.schema.relations:
        src_type, _, dst_type = relation
        parts = [
            _hop(subgraph, relation, hop, rows[dst_type], *bounds[dst_type][hop : hop + 2])
            for hop in range(len(hops))
        ]
        store = data if homogeneous else data[relation]
        store.num_sampled_edges = [len(part["e_id"]) for part in parts]
        store.e_id = rows[dst_type].new_empty(0)
        store.edge_index = rows[dst_type].new_empty(2, 0)
        for key in parts[0] if parts else ():
            store[key] = torch.cat([part[key] for part in parts], dim=int(key == "edge_index"))
        store.edge_index[0] = first_row[src_type][store.edge_index[0]]
    for relation, pairs in seeds.pairs.items():
        store = data if homogeneous else data[relation]
        store.edge_label_index, store.edge_label, store.pair_seed = pairs
    return data


def _hop(
    subgraph: Subgraph, relation: Relation, hop: int, rows: Tensor, start: int, stop: int
) -> dict[str, Tensor]:
    """One hop's edges into the merged rows [start, stop). Sources are still local ids."""
    edges = subgraph.blocks[-1 - hop].edges[relation]
    indptr, nodes = edges.adjacency.indptr.long(), rows[start:stop]
    counts = indptr[nodes + 1] - indptr[nodes]
    dst = torch.repeat_interleave(counts)
    picked = torch.arange(len(dst), device=dst.device) + (indptr[nodes + 1] - counts.cumsum(0))[dst]
    features = {
        _PYG_NAMES.get(name, f"edge_{name}"): values[picked]
        for name, values in edges.features.items()
    }
    for name, column in (("edge_time", edges.times), ("edge_weight", edges.weights)):
        features |= {} if column is None else {name: column.read()[picked]} | features
    edge_index = torch.stack([edges.adjacency.indices[picked].long(), dst + start])
    return {**features, "edge_index": edge_index, "e_id": edges.ids.read()[picked]}
