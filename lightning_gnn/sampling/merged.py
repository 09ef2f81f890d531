"""One hop of uniform sampling in all relations at once. It draws what each would draw alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from lightning_gnn.graph.merged import MergedRelations, merged_relations
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.cpu.backend import CpuKernels, as_pending
from lightning_gnn.kernels.cpu.neighbors import SampledArrays, apply_mask, draw_uniformly
from lightning_gnn.kernels.cpu.rng import GOLDEN
from lightning_gnn.kernels.cpu.runs import FoundRuns, find_runs
from lightning_gnn.kernels.interface import Draw
from lightning_gnn.sampling import joining
from lightning_gnn.sampling.neighbors import Neighbors
from lightning_gnn.sampling.node_set import NodeSet
from lightning_gnn.sampling.on_demand import OnDemand
from lightning_gnn.sampling.runs import Runs
from lightning_gnn.sampling.state import BatchState
from lightning_gnn.sampling.subgraph import HopEdges, Subgraph

# A node draws by key + GOLDEN * id, so a relation's key can be folded into its nodes' ids.
_INVERSE_GOLDEN = np.uint64(pow(int(GOLDEN), -1, 2**64))


@dataclass(frozen=True)
class MergedNeighbors:
    """Iterating gives the `Neighbors` of each relation. `context.expand` has no need to."""

    state: BatchState
    merged: MergedRelations
    frontier: Mapping[str, NodeSet]
    first_rows: dict[str, int]  # of each type, in the joined frontier
    found: FoundRuns
    drawn: SampledArrays  # grouped by run

    def __iter__(self) -> Iterator[Neighbors]:
        for relation, store in self.state.stores.items():
            pending = as_pending(self.arrays_of(relation))
            yield Neighbors(self.frontier[relation[2]], relation, store, pending)

    def arrays_of(self, relation: Relation) -> SampledArrays:
        """Grouped by the rows of the relation's destination type."""
        number, drawn = self.merged.numbers[relation], self.drawn
        first, last = self.found.bounds[number : number + 2]
        rows = self.found.rows[first:last] - self.first_rows[relation[2]]
        num_rows = len(self.frontier[relation[2]])
        indptr, degrees = np.zeros(num_rows + 1, np.int32), np.zeros(num_rows, np.int64)
        indptr[rows + 1] = np.diff(drawn.indptr[first : last + 1])
        degrees[rows] = drawn.degrees[first:last]
        edges = slice(drawn.indptr[first], drawn.indptr[last])
        positions = drawn.positions[edges] - self.merged.first_edges[number]
        positions = positions.astype(self.state.stores[relation].indptr.dtype)
        return SampledArrays(
            indptr.cumsum(dtype=np.int32), positions, drawn.neighbors[edges], degrees
        )


def merged_for(state: BatchState, frontier: Mapping[str, NodeSet]) -> MergedRelations | None:
    """The graph's merged relations, if it has them and these nodes can be drawn for there."""
    if state.time_index is not None or not isinstance(state.kernels, CpuKernels):
        return None
    for name in state.seeds:
        nodes = frontier.get(name)
        if not isinstance(nodes, NodeSet) or nodes.node_type != name or nodes.streams is not None:
            return None
    return merged_relations(state.graph)


def draw_merged(
    state: BatchState,
    merged: MergedRelations,
    frontier: Mapping[str, NodeSet],
    fanouts: np.ndarray,
    purpose: int | str,
    replace: bool,
) -> MergedNeighbors:
    """`fanouts` goes by the relations' numbers. With `replace`, none may be -1."""
    ids = [frontier[name].rows.exact.numpy() for name in merged.first_nodes]
    first_rows = dict(zip(merged.first_nodes, np.cumsum([0, *map(len, ids)]).tolist()))
    nodes = np.concatenate([part + first for part, first in zip(ids, merged.first_nodes.values())])
    found = find_runs(merged.node_bounds, merged.runs, nodes, len(fanouts), state.pool)
    counts = np.diff(found.bounds)

    # Deriving a key costs a microsecond, so only the relations with a choice to make get one.
    keys = np.zeros(len(fanouts), np.uint64)
    has_choice = (fanouts > 0) & (found.longest > (1 if replace else fanouts))
    relations = list(merged.numbers)
    for number in np.flatnonzero(has_choice).tolist():
        keys[number] = state.position.key(purpose, *relations[number])
    streams = np.concatenate(ids).take(found.rows)
    streams += (keys * _INVERSE_GOLDEN).view(np.int64).repeat(counts)

    mask = state.messages.merged_mask(merged, state.hidden)
    spans = apply_mask(found.starts, found.sizes, mask, state.pool)
    draw = Draw(int(fanouts.max()), replace, np.uint64(0))
    by_run = fanouts.repeat(counts) if fanouts.min() < draw.fanout else None
    dtype = merged.runs.dtype
    drawn = draw_uniformly(merged.indices, dtype, spans, streams, draw, mask, state.pool, by_run)
    return MergedNeighbors(state, merged, frontier, first_rows, found, drawn)


def add_merged_hop(state: BatchState, subgraph: Subgraph, neighbors: MergedNeighbors) -> Subgraph:
    """As `joining.add_hop`. In cooperative mode this is collective."""
    kernels, merged, found, drawn = (
        state.kernels,
        neighbors.merged,
        neighbors.found,
        neighbors.drawn,
    )
    edge_bounds = drawn.indptr[found.bounds]
    sources = {name: nodes.rows for name, nodes in subgraph.frontier.items()}
    local = {}
    for name, numbers in merged.by_source_type.items():
        part = torch.from_numpy(
            drawn.neighbors[edge_bounds[numbers.start] : edge_bounds[numbers.stop]]
        )
        count = state.graph.num_nodes(name)
        sources[name], (local[name],) = kernels.extend(sources[name].exact, [part], count)

    routed = joining.route_hop(state, subgraph, sources)
    parts = [joining.reorder(kernels, local[name], routed.places.get(name)) for name in local]
    indices = torch.from_numpy(np.concatenate([part.numpy() for part in parts]))

    def edges_of(relation: Relation) -> HopEdges:
        number = merged.numbers[relation]
        indptr, positions, _, degrees = map(torch.from_numpy, neighbors.arrays_of(relation))
        own = indices[edge_bounds[number] : edge_bounds[number + 1]]
        return HopEdges(indptr, own, positions, degrees)

    runs = Runs(
        found.bounds,
        edge_bounds,
        torch.from_numpy(drawn.indptr),
        indices,
        torch.from_numpy(drawn.degrees),
        torch.from_numpy(found.row_bounds),
        torch.from_numpy(found.by_row),
    )
    return joining.with_hop(state, subgraph, routed, OnDemand(state.stores, edges_of), runs)
