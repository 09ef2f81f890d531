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
    """Subclass this and write `assign`, for a partitioning of your own."""

    def assign(self, node_type: str, ids: np.ndarray, partitions: int) -> Any:
        """A partition, from 0, for each of some original ids. It must depend on the id alone."""
        raise NotImplementedError(f"{type(self).__name__} must define `assign`.")


class Splitter:
    """Subclass this and write `split`. It replaces the `split` of the node type or relation
    `table`, and is shown that table's ids and its `columns`.
    """

    def __init__(self, table: str, columns: Sequence[str] = ()) -> None:
        self.table, self.columns = table, [columns] if isinstance(columns, str) else list(columns)

    def split(self, rows: Mapping[str, np.ndarray]) -> Any:
        """For each of some rows, "train", "val", "test" or None. It must depend on the row alone.

        `rows` is by column. The cells of a text file are `str`, or None where they are empty.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `split`.")


def describe(plugin: object) -> str:
    """Changes with the class's code and the object's state, and is the same in every process."""
    digest = hashlib.sha256(json.dumps(_plain(plugin, 0)).encode())
    return f"{type(plugin).__name__}:{digest.hexdigest()[:16]}"


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        array = value.numpy(force=True) if isinstance(value, Tensor) else value
        return (
            array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()
        )
    if isinstance(value, Mapping):
        return sorted(json.dumps(_plain(item, depth)) for item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_plain(item, depth)) for item in value)
    if isinstance(value, list | tuple):
        return [_plain(item, depth) for item in value]
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, _plain(value.co_consts, depth)]
    if isinstance(value, partial):
        return _plain([value.func, value.args, value.keywords], depth)
    if inspect.isfunction(value):
        return _plain([value.__code__, _used_by(value) if depth < 4 else None], depth + 1)
    if hasattr(value, "__dict__") and not inspect.ismodule(value) and not inspect.isclass(value):
        own = (kind for kind in type(value).__mro__ if kind not in (Partitioner, Splitter))
        code = [f for kind in own for f in vars(kind).values() if inspect.isfunction(f)]
        return _plain([code, vars(value)], depth + 1) if depth < 3 else type(value).__name__
    return repr(value).partition(" at 0x")[0]


def _used_by(function: Any) -> list[Any]:
    """Its defaults, its closure, and the data and helpers of its own module that it names."""
    found = inspect.getclosurevars(function)
    inner = (code.co_names for code in function.__code__.co_consts if inspect.iscode(code))
    names = {*found.globals, *(name for each in inner for name in each)}
    own = {
        name: value
        for name in names
        if isinstance(value := function.__globals__.get(name), _DATA)
        or getattr(value, "__globals__", None) is function.__globals__
    }
    return [function.__defaults__, function.__kwdefaults__, found.nonlocals, own]
