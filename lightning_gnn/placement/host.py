"""Choosing the host's tiers: whether features are mapped or stay on disk, and their cache."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_gnn.errors import InputError, size_text
from lightning_gnn.features.store import Storage
from lightning_gnn.features.tiers import HostTiers
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.stores import Store
from lightning_gnn.kernels.device import host_bytes

NodeArrays = Mapping[str, Sequence[Storage]]  # by node type, arrays with a row for each node


def feature_arrays(graph: Graph) -> list[Storage]:
    return _arrays_of([*graph.node_stores.values(), *graph.edge_stores.values()])


def node_arrays(graph: Graph, aggregates: NodeArrays) -> NodeArrays:
    """The nodes' features and their precomputed aggregates, which are placed alike."""
    stores = graph.node_stores.items()
    return {name: [*_arrays_of([store]), *aggregates.get(name, ())] for name, store in stores}


def flatten(arrays: NodeArrays) -> list[Storage]:
    return [array for of_type in arrays.values() for array in of_type]


def _arrays_of(stores: Sequence[Store]) -> list[Storage]:
    return [column.storage for store in stores for column in store.features.columns.values()]


def place_on_host(
    graph: Graph, aggregates: NodeArrays, where: str, budget: int | None, processes: int
) -> tuple[HostTiers, list[str]]:
    """Set up the host's tiers. Also returns phrases about them, for the placement's summary."""
    tiers = HostTiers()
    arrays = feature_arrays(graph) + flatten(aggregates)
    notes = []
    if where in ("device", "pinned") and not all(isinstance(a, Tensor) for a in arrays):
        raise InputError(
            f"features={where!r} needs tensors, and a feature is in a FeatureStore. Leave it at "
            "auto, with `cache_bytes` for the most-read rows."
        )
    if where == "disk" and not graph.can_read_from_disk:
        raise InputError(
            'features="disk" needs a whole built dataset. For a file of your own, give a '
            "`DiskStore` to `Graph.from_tensors`."
        )
    size = sum(a.nbytes for a in arrays if isinstance(a, Tensor) and graph.file_of(a))
    if where == "disk" or (where == "auto" and size > host_bytes()):
        tiers.read_from_disk(arrays, graph.file_of)
        how = "direct" if all(disk.direct for disk in tiers.disks) else "buffered"
        notes.append(f"{size_text(size)} of features on disk, by {how} reads")
        if budget is None and where == "auto":
            budget = host_bytes() // 4 // processes
    if budget:
        tiers.cache(flatten(node_arrays(graph, aggregates)), budget)
        if not tiers.caches:
            raise InputError(
                "cpu_cache_bytes is for node features on disk or in a FeatureStore, and these are "
                'in memory or mapped. Set features="disk", or leave it out.'
            )
        notes.append(f"CPU cache of {size_text(budget)}")
    return tiers, notes
