"""A build's options, checked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_gnn.builder.encoders.statistics import Learned, load_learned
from lightning_gnn.builder.plugins import Partitioner, Splitter, describe
from lightning_gnn.errors import (
    InputError,
    check_choice,
    check_int,
    check_keys,
    parse_bytes,
    size_text,
)
from lightning_gnn.graph.storage import checksum
from lightning_gnn.kernels.device import host_bytes

PARTITIONERS = ("hash", "range", "metis")
_MIN_MEMORY = 10**7
_MAX_CHUNK_BYTES = 1 << 24
_MAX_PARTITIONS = 1 << 16


@dataclass(frozen=True)
class Reading:
    """How the node tables or the edge tables are read."""

    threads: int
    batch_size: int | None

    @classmethod
    def parse(cls, option: str, config: Mapping[str, Any] | None, memory: int) -> Reading:
        config = config or {}
        check_keys(option, config, ("threads", "batch_size"))
        given = {k: check_int(f"{option}.{k}", v, 1) for k, v in config.items() if v is not None}
        return cls(given.get("threads", _threads(memory)), given.get("batch_size"))


@dataclass(frozen=True)
class Options:
    partitions: int
    partitioner: str | Path | Partitioner
    splitters: dict[str, Splitter]
    inference: bool
    encode_like: Learned | None
    memory_limit: int
    parallel: bool
    node_reading: Reading
    edge_reading: Reading
    force: bool
    progress: bool

    @classmethod
    def parse(cls, given: Mapping[str, Any], machines: int) -> Options:
        """Check the arguments of `build_dataset`."""
        for name in ("inference", "parallel", "force", "progress"):
            check_choice(name, given[name], (True, False))
        memory = given["memory_limit"]
        memory = host_bytes() // 4 if memory is None else parse_bytes("memory_limit", memory)
        if memory < _MIN_MEMORY:
            raise InputError(
                f"memory_limit must be {size_text(_MIN_MEMORY)} or more, not {size_text(memory)}."
            )
        partitioner = _partitioner(given["partitioner"], machines)
        partitions = given["partitions"]
        if partitions is None:
            partitions = _partitions_in(partitioner) if isinstance(partitioner, Path) else machines
        if check_int("partitions", partitions, machines) > _MAX_PARTITIONS:
            raise InputError(f"partitions may be at most {_MAX_PARTITIONS:,}, not {partitions:,}.")
        if partitioner == "metis" and partitions < 2:
            raise InputError("metis needs partitions of at least 2, such as the number of ranks.")
        splitters = _splitters(given["splitter"])
        encode_like = given["encode_like"]
        return cls(
            partitions=int(partitions),
            partitioner=partitioner,
            splitters={} if given["inference"] else splitters,
            inference=bool(given["inference"]),
            encode_like=None if encode_like is None else load_learned(encode_like),
            memory_limit=memory,
            parallel=bool(given["parallel"]),
            node_reading=Reading.parse("node_reading", given["node_reading"], memory),
            edge_reading=Reading.parse("edge_reading", given["edge_reading"], memory),
            force=bool(given["force"]),
            progress=bool(given["progress"]),
        )

    @property
    def threads(self) -> int:
        """The number of threads for the steps after reading."""
        return _threads(self.memory_limit)

    @property
    def chunk_bytes(self) -> int:
        """The size of a chunk. A thread may hold a few dozen of them while it decodes or sorts."""
        readers = self.node_reading.threads + self.edge_reading.threads
        return min(self.memory_limit // (32 * max(readers, 2 * self.threads)), _MAX_CHUNK_BYTES)

    def identity(self) -> dict[str, Any]:
        """Return the options that change the stored arrays, as JSON data for the fingerprint."""
        if isinstance(self.partitioner, str):
            partitioner = self.partitioner
        elif isinstance(self.partitioner, Path):
            partitioner = f"assignment:{checksum(self.partitioner)[:16]}"
        else:
            partitioner = describe(self.partitioner)
        identity: dict[str, Any] = {"partitions": self.partitions, "partitioner": partitioner}
        if self.splitters:
            identity["splitter"] = [describe(splitter) for splitter in self.splitters.values()]
        if self.inference:
            identity["inference"] = self.inference
        return identity


def _threads(memory: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(cores or 1, 8, memory // 10**8), 1)


def _partitioner(given: Any, machines: int) -> str | Path | Partitioner:
    if isinstance(given, Partitioner):
        return given
    if isinstance(given, str | os.PathLike) and str(given).endswith(".parquet"):
        path = Path(given).expanduser()
        if not path.is_file():
            raise InputError(f"partitioner: the assignment {path} does not exist.")
        return path
    check_choice("partitioner (a name, a Partitioner or a .parquet file)", given, PARTITIONERS)
    if given == "metis" and machines > 1:
        raise InputError(
            "metis runs on one machine. Build there first, and give the assignment.parquet in that "
            "root as the partitioner of the spread build."
        )
    return given


def _partitions_in(assignment: Path) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parts = pq.ParquetFile(assignment).iter_batches(columns=["partition"])
        return 1 + max(int(part["partition"].to_numpy().max()) for part in parts)
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise InputError(
            f"partitioner: {assignment} has no column of partitions: {error}"
        ) from None


def _splitters(given: Any) -> dict[str, Splitter]:
    """Check the `splitter` argument, and return the splitters by table."""
    if given is None:
        return {}
    splitters = given if isinstance(given, list | tuple) else [given]
    for splitter in splitters:
        if not isinstance(splitter, Splitter) or not hasattr(splitter, "table"):
            raise InputError(
                f"splitter must be a Splitter that has called `super().__init__(table)`, or a "
                f"list of them, not {splitter!r:.80}."
            )
    by_table = {splitter.table: splitter for splitter in splitters}
    if len(by_table) < len(splitters):
        raise InputError("Two splitters are for the same table. Keep one.")
    return dict(sorted(by_table.items()))
