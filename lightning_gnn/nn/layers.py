"""Graph convolutions over one relation of a block.

Each is called as `layer(block.inputs(h), edges)`, where `edges` is `block.edge_index` or, to save
making that, `block.adjacency`. `in_size` is one width, or (source, destination) for a relation
between two node types.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.kernels.eager import eager
from lightning_gnn.nn.aggregation import Rows, aggregate, bag_sums, dense
from lightning_gnn.nn.dense import Linear
from lightning_gnn.sampling.adjacency import Adjacency

Size = int | tuple[int, int]
Pair = tuple[Rows, Rows]


class SAGEConv(nn.Module):
    """GraphSAGE: a linear map of the neighbours' mean (or sum) joined to the node's own row."""

    def __init__(self, in_size: Size, out_size: int, aggregation: str = "mean") -> None:
        super().__init__()
        check_choice("aggregation", aggregation, ("mean", "sum"))
        self.aggregation = aggregation
        self.linear = Linear(sum(_sizes(in_size)), out_size)

    @eager
    def forward(self, h: Pair, edges: Tensor | Adjacency) -> Tensor:
        src, dst, adjacency = _unpack(h, edges)
        scale = 1 / _counts(adjacency, src).clamp(min=1) if self.aggregation == "mean" else None
        return self.linear(aggregate(src, adjacency, scale, root_features=dst))


class GCNConv(nn.Module):
    """GCN, normalised by the degrees in the whole graph.

    The sum over sampled edges is scaled by degree / edges drawn, so it is an unbiased estimate of
    the full one. Within one node type each node has a self-loop. Between two types there is none,
    and the destination's own row has weights of its own.
    """

    def __init__(self, in_size: Size, out_size: int) -> None:
        super().__init__()
        self.bipartite = not isinstance(in_size, int)
        src_size, dst_size = _sizes(in_size)
        self.linear = Linear(src_size + dst_size * self.bipartite, out_size)
        nn.init.xavier_uniform_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    @eager
    def forward(self, h: Pair, edges: Tensor | Adjacency) -> Tensor:
        src, dst, adjacency = _unpack(h, edges)
        if (degrees := adjacency.degrees()) is None:
            raise InputError(
                "GCNConv needs the whole graph's degrees, which a copied or edited edge_index has "
                "lost. Pass `block.edge_index` or `block.adjacency` as it is."
            )
        if not adjacency.same_type and not self.bipartite:
            raise InputError("Between two node types, give GCNConv in_size=(source, destination).")
        counts, loop = _counts(adjacency, src), int(not self.bipartite)
        out_degree, in_degree = degrees[0].to(counts.dtype) + loop, degrees[1].to(counts.dtype)
        norm = (in_degree + loop).clamp(min=1).rsqrt()
        scale = norm * in_degree / counts.clamp(min=1)
        weights = out_degree.rsqrt()[adjacency.indices]
        if self.bipartite:
            return self.linear(aggregate(src, adjacency, scale, weights, root_features=dst))
        own = dense(dst)
        own_weight = (norm * out_degree[: len(own)].rsqrt()).to(own.dtype)
        return self.linear(aggregate(src, adjacency, scale, weights) + own * own_weight[:, None])


class GINConv(nn.Module):
    """GIN: a two-layer perceptron of the neighbours' sum plus (1 + eps) times the node's row."""

    def __init__(self, in_size: Size, out_size: int) -> None:
        super().__init__()
        src_size, dst_size = _sizes(in_size)
        self.eps = nn.Parameter(torch.zeros(1))
        self.own = nn.Identity() if src_size == dst_size else Linear(dst_size, src_size, bias=False)
        self.first = Linear(src_size, out_size)
        self.first.relu = True
        self.second = Linear(out_size, out_size)

    @eager
    def forward(self, h: Pair, edges: Tensor | Adjacency) -> Tensor:
        src, dst, adjacency = _unpack(h, edges)
        total = aggregate(src, adjacency) + (1 + self.eps) * self.own(dense(dst))
        return self.second(self.first(total))


class GATConv(nn.Module):
    """GAT: attention over the neighbours and the node itself. The heads share `out_size`."""

    def __init__(self, in_size: Size, out_size: int, heads: int = 1) -> None:
        super().__init__()
        if out_size % check_int("heads", heads, 1):
            raise InputError(f"The size {out_size} must be a multiple of heads={heads}.")
        src_size, dst_size = _sizes(in_size)
        self.src = Linear(src_size, out_size, bias=False)
        self.dst = None if isinstance(in_size, int) else Linear(dst_size, out_size, bias=False)
        self.src_attention = nn.Parameter(torch.empty(heads, out_size // heads))
        self.dst_attention = nn.Parameter(torch.empty(heads, out_size // heads))
        self.bias = nn.Parameter(torch.zeros(out_size))
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.xavier_uniform_(weight)

    @eager
    def forward(self, h: Pair, edges: Tensor | Adjacency) -> Tensor:
        src, dst, adjacency = _unpack(h, edges)
        heads, width = self.src_attention.shape
        z_src = self.src(dense(src)).unflatten(1, (heads, width))
        z_dst = (self.dst or self.src)(dense(dst)).unflatten(1, (heads, width))
        wide = torch.promote_types(z_src.dtype, torch.float32)
        as_source, as_own, as_target = (
            (z * attention).sum(2, dtype=wide)
            for z, attention in (
                (z_src, self.src_attention),
                (z_dst, self.src_attention),
                (z_dst, self.dst_attention),
            )
        )
        targets = adjacency.destinations()
        scores = as_source.index_select(0, adjacency.indices) + as_target.index_select(0, targets)
        scores, own = F.leaky_relu(scores, 0.2), F.leaky_relu(as_own + as_target, 0.2)
        spread = targets[:, None].expand_as(scores)
        top = own.detach().scatter_reduce(0, spread, scores.detach(), "amax")
        top = top.maximum(carry["top"]) if (carry := adjacency.carry) else top
        weights, own = (scores - top[targets]).exp(), (own - top).exp()
        sums = [
            bag_sums(z_src[:, head], adjacency.indices, adjacency.indptr, weights[:, head])
            for head in range(heads)
        ]
        total, mass = torch.stack(sums, 1), torch.zeros_like(own).index_add(0, targets, weights)
        if carry:
            fade = (carry["top"] - top).exp()
            total, mass = total + fade[:, :, None] * carry["sum"], mass + fade * carry["mass"]
        if carry is not None:
            carry |= {"top": top, "sum": total, "mass": mass}
        total = (total + own[:, :, None] * z_dst) / (own + mass)[:, :, None]
        return total.flatten(1).to(z_src.dtype) + self.bias


def _sizes(in_size: Size) -> tuple[int, int]:
    src, dst = (in_size, in_size) if isinstance(in_size, int) else in_size
    return check_int("in_size", src, 1), check_int("in_size", dst, 1)


def _counts(adjacency: Adjacency, rows: Rows) -> Tensor:
    counts = adjacency.counts()
    if (carry := adjacency.carry) is not None:
        counts = carry["count"] = carry.get("count", 0) + counts.long()
    return counts.to(torch.promote_types(rows.dtype, torch.float32))


def _unpack(h: Any, edges: Any) -> tuple[Rows, Rows, Adjacency]:
    if not isinstance(h, tuple) or isinstance(h[0], dict) or isinstance(edges, dict):
        raise InputError(
            "Call a layer as `layer(block.inputs(h), block.edge_index)`. On a heterogeneous graph, "
            "put one for each relation into `lightning_gnn.nn.HeteroConv`."
        )
    src, dst = h
    if isinstance(edges, Tensor):
        edges = Adjacency.of_edge_index(edges, len(src), len(dst))
    if (len(src), len(dst)) != (edges.num_src, edges.num_dst):
        raise InputError(
            f"The layer got {len(src)} source and {len(dst)} destination rows, but its edges join "
            f"{edges.num_src} to {edges.num_dst}. Pass `block.inputs(h)` of the same block."
        )
    return src, dst, edges
