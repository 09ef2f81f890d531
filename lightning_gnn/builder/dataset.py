"""`build_dataset`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_gnn.builder.cache import BuildCache
from lightning_gnn.builder.child_process import in_child
from lightning_gnn.builder.options import Options
from lightning_gnn.builder.plugins import Partitioner, Splitter
from lightning_gnn.builder.sources.source import origin_of
from lightning_gnn.distributed.hosts import Hosts
from lightning_gnn.distributed.rendezvous import Rendezvous
from lightning_gnn.errors import check_int
from lightning_gnn.graph.graph import Graph

Location = str | os.PathLike[str]


def build_dataset(
    spec: Any,
    root: Location | None = None,
    *,
    partitions: int | None = None,
    partitioner: Location | Partitioner | None = None,
    splitter: Splitter | Sequence[Splitter] | None = None,
    inference: bool = False,
    encode_like: Any = None,
    spread: bool | int = False,
    memory_limit: int | str | None = None,
    parallel: bool | None = None,
    node_reading: Mapping[str, int | None] | None = None,
    edge_reading: Mapping[str, int | None] | None = None,
    force: bool = False,
    progress: bool = True,
) -> Graph:
    """Build a source into a stored dataset, in a child process, unless it is up to date.

    A build that fails or is killed leaves the previous one in place, and so does one that succeeds
    while a process still has it open. Builds of one root wait for each other.

    Args:
        spec: A YAML spec, a folder that holds `graph.yaml`, or the same content as a mapping. Or a
            GiGL, OGB, GraphBolt or TU dataset; PyG's graphs or datasets; or a SciPy sparse matrix.
        root: Where the dataset goes. Defaults to a folder under `~/.cache/lightning_gnn`.
        partitions: How many id ranges each node type is cut into. Defaults to one a machine.
        partitioner: "hash" of the original ids (the default), "range" over the sorted ids, "metis",
            the `assignment.parquet` that metis has saved, or a `Partitioner`.
        splitter: A `Splitter`, or one for each of several tables.
        inference: Leave out the splits and the label tables.
        encode_like: A checkpoint, a built dataset or a schema, whose classes, categories and
            statistics this build takes over.
        spread: Build together with the launcher's other machines, each its own partitions. True,
            or the number of machines where the launcher does not say.
        memory_limit: For the build's own memory, like "2GB". Defaults to a quarter of all.
        parallel: False reads the tables one after another.
        node_reading, edge_reading: `threads`, the files that are read at once, and `batch_size`,
            the most rows in a step.
        force: Build even if nothing has changed.
        progress: Log the steps, and show a bar for those that take long.
    """
    given = dict(locals())
    machines = None if isinstance(spread, bool) else check_int("spread", spread, 1)
    meeting = Rendezvous.of(machines) if spread and machines != 1 else None
    if not meeting:
        with _refresh(given, None) as refresh:
            return refresh.if_fresh() or in_child(refresh.run)

    def together() -> Path:
        # Joined first, so that any mistake on one machine reaches the others.
        with meeting.join() as hosts, _refresh(given, hosts) as refresh:
            refresh.run()
            return refresh.root

    return Graph.open(meeting.once_per_machine(lambda: str(in_child(together))))


@contextmanager
def _refresh(given: dict[str, Any], hosts: Hosts | None) -> Iterator[BuildCache]:
    with origin_of(given["spec"], given["inference"] is True) as origin:
        defaults = {"partitioner": "hash", "parallel": True, **origin.defaults}
        given = given | {key: value for key, value in defaults.items() if given[key] is None}
        options, root = Options.parse(given, hosts.size if hosts else 1), given["root"]
        root = origin.default_root(options, bool(hosts)) if root is None else root
        yield BuildCache(origin, Path(root).expanduser(), options, hosts or Hosts())
