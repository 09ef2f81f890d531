"""A user's pairs of original ids, as the graph's."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_gnn.builder.readers.dispatch import read_file
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.builder.sources.files import File
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors
from lightning_gnn.builder.tables.id_set import check_ids
from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.tasks.pairs import PairTask
from lightning_gnn.tasks.task import Task

_CHUNK_BYTES = 1 << 27  # large, as each chunk's lookup hashes all ids of the type


def pair_task(trained_on: Task, graph: Graph, relation: Relation, pairs: Any) -> PairTask:
    is_file = isinstance(pairs, str | os.PathLike)
    if not is_file and not (isinstance(pairs, tuple) and len(pairs) == 2):
        raise InputError(f"pairs must be a file or `(sources, destinations)`, not {pairs!r:.80}.")
    place = str(pairs) if is_file else "pairs"
    found: list[list[np.ndarray]] = [[np.empty(0, np.int64)] for _ in range(2)]
    parts = _read(os.path.expanduser(pairs)) if is_file else [pairs]
    for part in parts:
        for ids, column, name, original in zip(found, ("src", "dst"), relation[::2], part):
            try:
                ids.append(graph.internal_ids(original, name).numpy())
            except InputError as error:
                raise InputError(
                    f"{place}, {column}: {error} Spell ids as the dataset's tables do. For new "
                    "nodes, predict on a dataset that has them."
                ) from None
    src, dst = map(np.concatenate, found)
    if not 0 < len(src) == len(dst):
        raise InputError(f"{place} has {len(src):,} src and {len(dst):,} dst ids. Give pairs.")
    return PairTask(trained_on, relation, src, dst)


def _read(path: str) -> Iterator[list[np.ndarray]]:
    table = TableSpec(place="pairs, which takes a table with the header src,dst and no options")
    row = 0
    for columns in read_file(ReadRequest(table, File(path), ("src", "dst"), _CHUNK_BYTES)):
        chunk = Chunk(path, row, row, columns, len(columns["src"]))
        row_errors = RowErrors()
        for name in columns:
            check_ids(chunk, name, row_errors)
        row_errors.check("pairs")
        yield [columns[name].to_numpy(zero_copy_only=False) for name in ("src", "dst")]
        row += chunk.size
