"""Writing a relation's indexes for temporal and weighted sampling."""

from lightning_gnn.builder.storage.output import Folder
from lightning_gnn.builder.tables.csc import WrittenCSC
from lightning_gnn.builder.tables.nodes import NodeBuilder
from lightning_gnn.graph.edge_orders import OwnEdges, order_dtypes, order_in_parts
from lightning_gnn.graph.stores import BY_TIME, BY_WEIGHT, OrderFiles

_BYTES_PER_EDGE = 40


def write_orders(folder: Folder, csc: WrittenCSC, sources: NodeBuilder) -> None:
    """For the edges as messages flow, which come from `sources`. This is collective."""
    own = (csc.indptr, csc.bounds[folder.context.hosts.rank], csc.rows["indices"])
    if "time" in csc.rows:
        _write(folder, csc, BY_TIME, OwnEdges(*own, csc.rows["time"]))
    elif sources.spec.time:
        _write(folder, csc, BY_TIME, OwnEdges(*own, sources.all_times(), by_source=True))
    if "weight" in csc.rows:
        _write(folder, csc, BY_WEIGHT, OwnEdges(*own, csc.rows["weight"]))


def _write(folder: Folder, csc: WrittenCSC, files: OrderFiles, edges: OwnEdges) -> None:
    context = folder.context
    part_edges = max(context.options.chunk_bytes // _BYTES_PER_EDGE, 1)
    parts = order_in_parts(files, edges, part_edges, context.scratch.zeros)
    dtypes = order_dtypes(files, csc.indptr)
    folder.write({name: (dtype, ()) for name, dtype in dtypes.items()}, parts, csc.bounds)
