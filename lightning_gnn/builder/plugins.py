"""The classes that users extend to steer a build."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from datetime import date
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

_DATA = (int, float, str, list, tuple, set, frozenset, dict, np.ndarray, np.generic, Tensor, date)


class Partitioner:
    r"""The base class for a partitioning of your own. Subclass it and implement `assign`.

    Pass an instance to `build_dataset` as `partitioner`. Its code and attributes are part of the
    dataset's fingerprint, so a change to either causes a new build.

    Example:
        >>> from pathlib import Path
        >>> class ByParity(lg.Partitioner):
        ...     def assign(self, node_type, ids, partitions):
        ...         return ids % partitions
        >>> _ = Path("links.csv").write_text("src,dst\n0,1\n1,2\n2,3\n")
        >>> links = {
        ...     "files": "links.csv",
        ...     "src": {"type": "page", "column": "src"},
        ...     "dst": {"type": "page", "column": "dst"},
        ... }
        >>> spec = {"nodes": {"page": {}}, "edges": {"links": links}}
        >>> graph = lg.build_dataset(spec, "dataset", partitions=2, partitioner=ByParity())
        >>> graph.original_ids([0, 1, 2, 3]).tolist()
        [0, 2, 1, 3]
    """

    def assign(self, node_type: str, ids: np.ndarray, partitions: int) -> Any:
        """Choose the partition of each node in a batch.

        A node's partition must not depend on which other nodes are in the batch.

        Args:
            node_type: The name of the nodes' type.
            ids: The nodes' original ids, as an array of integers or of `str`.
            partitions: The number of partitions.

        Returns:
            An array or a list with an integer from 0 to `partitions - 1` for each id.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `assign`.")


class Splitter:
    r"""The base class for a split of your own. Subclass it and implement `split`.

    Pass an instance to `build_dataset` as `splitter`. It replaces the `split` that the spec gives
    for its table. Its code and attributes are part of the dataset's fingerprint, so a change to
    either causes a new build.

    Args:
        table: The name of the node type or relation to split, or "graphs" for the small graphs of
            a collection.
        columns: The table's columns that `split` needs besides the ids.

    Example:
        >>> from pathlib import Path
        >>> class ByYear(lg.Splitter):
        ...     def split(self, rows):
        ...         return np.where(rows["year"].astype(int) < 2020, "train", "test")
        >>> _ = Path("papers.csv").write_text("id,year\n0,2018\n1,2019\n2,2021\n")
        >>> _ = Path("cites.csv").write_text("src,dst\n1,0\n2,1\n")
        >>> papers = {"files": "papers.csv", "id": "id"}
        >>> cites = {
        ...     "files": "cites.csv",
        ...     "src": {"type": "paper", "column": "src"},
        ...     "dst": {"type": "paper", "column": "dst"},
        ... }
        >>> spec = {"nodes": {"paper": papers}, "edges": {"cites": cites}}
        >>> graph = lg.build_dataset(spec, "dataset", splitter=ByYear("paper", ["year"]))
        >>> graph.split("train").tolist(), graph.split("test").tolist()
        ([0, 1], [2])
    """

    def __init__(self, table: str, columns: Sequence[str] = ()) -> None:
        self.table = table
        self.columns = [columns] if isinstance(columns, str) else list(columns)

    def split(self, rows: Mapping[str, np.ndarray]) -> Any:
        """Choose the split of each row in a batch.

        A row's split must not depend on which other rows are in the batch.

        Args:
            rows: An array for each of the table's id columns and for each of `columns`, by name.
                The other cells of a text file are `str`, or None where they are empty.

        Returns:
            An array or a list with "train", "val", "test" or None for each row.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `split`.")


def describe(plugin: object) -> str:
    """Name a plugin by a hash of its code and state, which is the same in every process."""
    digest = hashlib.sha256(json.dumps(_to_json(plugin, 0)).encode())
    return f"{type(plugin).__name__}:{digest.hexdigest()[:16]}"


def _to_json(value: Any, depth: int) -> Any:
    """Reduce a value to JSON data. `depth` counts functions and objects, and so ends cycles."""
    if isinstance(value, Tensor | np.ndarray):
        array = value.numpy(force=True) if isinstance(value, Tensor) else value
        if array.dtype == object:
            return array.tolist()
        return hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return sorted(json.dumps(_to_json(item, depth)) for item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_to_json(item, depth)) for item in value)
    if isinstance(value, list | tuple):
        return [_to_json(item, depth) for item in value]
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, _to_json(value.co_consts, depth)]
    if isinstance(value, partial):
        return _to_json([value.func, value.args, value.keywords], depth)
    if inspect.isfunction(value):
        dependencies = _dependencies(value) if depth < 4 else None
        return _to_json([value.__code__, dependencies], depth + 1)
    if hasattr(value, "__dict__") and not inspect.ismodule(value) and not inspect.isclass(value):
        if depth >= 3:
            return type(value).__name__
        methods = []
        for cls in type(value).__mro__:
            if cls not in (Partitioner, Splitter):
                methods += [member for member in vars(cls).values() if inspect.isfunction(member)]
        return _to_json([methods, vars(value)], depth + 1)
    return repr(value).partition(" at 0x")[0]


def _dependencies(function: Any) -> list[Any]:
    """Return a function's defaults, its closure, and the module's data and helpers it names."""
    variables = inspect.getclosurevars(function)
    names = set(variables.globals)
    for constant in function.__code__.co_consts:
        if inspect.iscode(constant):
            names.update(constant.co_names)
    used_globals = {}
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, _DATA) or getattr(value, "__globals__", None) is function.__globals__:
            used_globals[name] = value
    return [function.__defaults__, function.__kwdefaults__, variables.nonlocals, used_globals]
