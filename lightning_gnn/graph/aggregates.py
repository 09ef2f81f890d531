"""Each node's aggregate of its neighbours' stored "x", over all edges of a relation."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.features.column import Column
from lightning_gnn.features.watched import edits_of, have_equal_values
from lightning_gnn.graph.derived import Create, scratch_arrays
from lightning_gnn.graph.file_maps import map_file
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.graph.storage import read_array
from lightning_gnn.graph.stores import EdgeStore
from lightning_gnn.kernels.cpu.aggregate import sum_sources

# "mean": the neighbours' mean, or 0 without any.
# "symmetric": their sum, each over the root of its out-degree and of the node's in-degree.
# "renormalized": the same without the graph's self-loops, and with 1 added to both degrees for the
# one self-loop that GCN gives each node. The layer adds that loop's own term.
Kind = Literal["mean", "symmetric", "renormalized"]
AggregateKey = tuple[Relation, Kind]  # the relation is as messages flow

_COMPARED_ROWS = 256  # with the file's, which shows an edit of the whole feature
_CHUNK_BYTES = 1 << 25
_INDEX_BYTES = 64  # for each edge or node of a chunk, besides its row


class Aggregates:
    """Makes each aggregate at its first use. A pickled copy is empty.

    Attributes:
        wanted: Those that the model is known to read, which are placed and prefetched.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.wanted: frozenset[AggregateKey] = frozenset()
        self._arrays: dict[AggregateKey, Tensor] = {}
        self._in_degrees: dict[Relation, Tensor] = {}
        self._edits: dict[str, int] = {}  # of each type's "x", when it was first aggregated
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Aggregates, (self.graph,)

    def array(self, relation: Relation, kind: Kind) -> Tensor:
        """[nodes of the destination type, numbers in a source's row]. A featureless source is 1."""
        with self._lock, torch.inference_mode(False):
            if (relation, kind) not in self._arrays:
                self._edits.setdefault(relation[0], self._count_edits(relation[0]))
                self._arrays[relation, kind] = torch.from_numpy(self._make(relation, kind))
            return self._arrays[relation, kind]

    def wanted_arrays(self) -> dict[str, list[Tensor]]:
        """By the node type that has a row in them."""
        arrays: dict[str, list[Tensor]] = {}
        for relation, kind in sorted(self.wanted):
            arrays.setdefault(relation[2], []).append(self.array(relation, kind))
        return arrays

    def in_degree(self, relation: Relation) -> Tensor:
        if relation not in self._in_degrees:
            indptr = self.graph.flow.edge_stores[relation].indptr
            self._in_degrees[relation] = torch.from_numpy(np.diff(indptr))
        return self._in_degrees[relation]

    def check_current(self) -> None:
        """Raise if a feature has been edited in place since it was aggregated."""
        for node_type, edits in list(self._edits.items()):
            if self._count_edits(node_type) != edits:
                raise InputError(
                    f"precompute=True has aggregated the feature 'x' of {node_type!r}, which has "
                    "been edited since. Make a new GraphDataModule after editing it."
                )

    def _feature(self, node_type: str) -> Column | None:
        if not self.graph.schema.feature_size(node_type):
            return None
        return self.graph.node_stores[node_type].features.column("x")

    def _count_edits(self, node_type: str) -> int:
        feature = self._feature(node_type)
        return edits_of(feature.storage) if feature and isinstance(feature.storage, Tensor) else 0

    def _make(self, relation: Relation, kind: Kind) -> np.ndarray:
        graph, node_type = self.graph, relation[0]
        store = graph.flow.edge_stores[relation]
        name = f"aggregate-{graph.schema.relations.index(relation)}-{kind}"
        feature = self._feature(node_type)
        if feature is None:
            ones = Column(torch.ones(1, 1).expand(graph.num_nodes(node_type), 1))
            return graph.derive(name, partial(_fill, store, ones, kind), with_dataset=True)["rows"]

        storage = feature.storage
        if getattr(storage, "requires_grad", False):
            raise InputError(
                f"precompute=True needs fixed inputs, and the feature 'x' of {node_type!r} "
                "requires a gradient. Detach it, or leave out precompute."
            )
        file = graph.file_of(storage) if isinstance(storage, Tensor) else None
        if file and graph.has_built_feature(node_type, "x") and not self._count_edits(node_type):
            # Mapped anew: an edit through NumPy goes uncounted, and must not reach other runs.
            rows = torch.from_numpy(read_array(map_file(file), file, "Rebuild the dataset."))
            rows = rows.view(storage.dtype)
            step = len(rows) // _COMPARED_ROWS + 1
            if have_equal_values(rows[::step], cast(Tensor, storage)[::step]):
                fill = partial(_fill, store, Column(rows, scale=feature.scale), kind)
                return graph.derive(name, fill, with_dataset=True)["rows"]
        is_in_memory = isinstance(storage, Tensor) and file is None
        return scratch_arrays(partial(_fill, store, feature, kind), is_in_memory)["rows"]


class _Chunk(NamedTuple):
    """The edges into some consecutive nodes, or a piece of one hub's."""

    nodes: slice
    offsets: np.ndarray  # of those nodes' edges in the graph's CSC, with the last one's end


def _fill(store: EdgeStore, feature: Column, kind: Kind, create: Create) -> None:
    dtype = torch.float64 if feature.dtype == torch.float64 else torch.float32
    width = int(np.prod(feature.scheme.shape))
    out = create("rows", (len(store.indptr) - 1, width), str(dtype).removeprefix("torch."))
    loops = np.empty(0, np.int64)
    if kind == "renormalized" and len(store.self_loops[0]):
        loops = np.bincount(store.self_loops[0], minlength=len(out))

    size = max(_CHUNK_BYTES // (width * dtype.itemsize + _INDEX_BYTES), 1)
    carried: np.ndarray | None = None  # a hub's sum so far, in float64
    for chunk in _chunks(store.indptr, size):
        sources = store.indices[chunk.offsets[0] : chunk.offsets[-1]]
        if not len(sources):
            continue
        weights, scale = _factors(store, kind, loops, chunk, sources)
        rows, places = _read(feature, sources, width, dtype)
        offsets = (chunk.offsets - chunk.offsets[0]).astype(np.int32)
        edges = (offsets, places, weights.astype(out.dtype), scale.astype(out.dtype))
        sum_sources(rows, edges, out[chunk.nodes], torch.get_num_threads())

        if carried is not None:
            carried += out[chunk.nodes]
            out[chunk.nodes] = carried
        if chunk.offsets[-1] == store.indptr[chunk.nodes.stop]:
            carried = None
        elif carried is None:
            carried = out[chunk.nodes].astype(np.float64)


def _chunks(indptr: np.ndarray, size: int) -> Iterator[_Chunk]:
    """Each has at most `size` nodes and `size` edges."""
    start = 0
    while start < len(indptr) - 1:
        offsets = indptr[start : start + size + 1].astype(np.int64)
        count = int(np.searchsorted(offsets, offsets[0] + size, "right")) - 1
        if count:
            yield _Chunk(slice(start, start + count), offsets[: count + 1])
        else:
            for first in range(offsets[0], offsets[1], size):
                piece = np.array([first, min(first + size, offsets[1])])
                yield _Chunk(slice(start, start + 1), piece)
        start += max(count, 1)


def _factors(
    store: EdgeStore, kind: Kind, loops: np.ndarray, chunk: _Chunk, sources: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A weight for each edge, or none, and a scale for each node. `loops` may be empty."""
    nodes = chunk.nodes
    in_degree = np.diff(store.indptr[nodes.start : nodes.stop + 1]).astype(np.float64)
    if kind == "mean":
        return np.empty(0), 1 / in_degree.clip(min=1)
    out_degree = store.out_degree.numpy()[sources].astype(np.float64)
    if kind == "symmetric":
        return out_degree**-0.5, in_degree.clip(min=1) ** -0.5
    if not len(loops):
        return (out_degree + 1) ** -0.5, (in_degree + 1) ** -0.5
    destinations = np.repeat(np.arange(nodes.start, nodes.stop), np.diff(chunk.offsets))
    weights = np.where(sources == destinations, 0, (out_degree - loops[sources] + 1) ** -0.5)
    return weights, (in_degree - loops[nodes] + 1) ** -0.5


def _read(
    feature: Column, sources: np.ndarray, width: int, dtype: torch.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """A matrix that has the sources' rows, and each one's place in it."""
    storage = feature.storage
    is_summable = feature.is_direct and feature.dtype == dtype
    if is_summable and isinstance(storage, Tensor) and storage.is_contiguous():
        return storage.numpy().reshape(len(storage), width), sources
    ids, places = np.unique(sources, return_inverse=True)
    rows = feature.at(torch.from_numpy(ids.astype(np.int64))).read().detach().to("cpu", dtype)
    return rows.reshape(len(ids), width).contiguous().numpy(), places.astype(np.int32)
