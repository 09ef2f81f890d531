"""The folders that Spark and Hive write: columns in the names of folders, and marker files."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from urllib.parse import unquote

from lightning_gnn.builder.sources.files import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_MARKER = re.compile(
    r"_SUCCESS.*|_(common_|spark_)?metadata|_(started|committed)_.*|_temporary|_delta_log"
    r"|\.(spark|hive)-staging.*|.*_\$folder\$|.*\.(crc|md5|sha1|sha256|sha512)"
)


def is_marker(name: str, pattern: str) -> bool:
    """Return whether a file that `pattern` matches is a writer's bookkeeping, or lies in such.

    A name that the pattern spells out is meant.
    """
    spelled_out = PurePosixPath(pattern).parts
    parts = PurePosixPath(name).parts
    return any(_MARKER.fullmatch(part) and part not in spelled_out for part in parts)


def partition_values(path: str) -> dict[str, str]:
    """Return the values that the folders above a file state, as in `year=2024/part-0.csv`."""
    values = {}
    for folder in PurePosixPath(path).parent.parts:
        column, equals, value = folder.partition("=")
        if column and equals:
            values[unquote(column)] = "" if value == _NULL else unquote(value).strip()
    return values


def partition_cells(file: File, columns: Iterable[str]) -> dict[str, str]:
    """Return the cell of each of `columns` that a file's folders state. Case is ignored."""
    values = {name.casefold(): value for name, value in partition_values(file.name).items()}
    return {name: values[name.casefold()] for name in columns if name.casefold() in values}
