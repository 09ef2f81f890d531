"""Sources that are not tables. Each is written out as tables with a spec, and built as usual."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_gnn.graph.storage import checksum


def is_foreign(source: Any) -> bool:
    return _tu_prefix(source) is not None or _is_sequence(source)


@contextmanager
def as_tables(source: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """A spec whose files last as long as the context, and a name for the dataset's default root."""
    from lightning_gnn.build import small_graphs  # loads pyarrow

    with tempfile.TemporaryDirectory(prefix="lightning_gnn-") as name:
        folder = Path(name)
        if prefix := _tu_prefix(source):
            spec, home = small_graphs.from_tu(prefix, folder), str(prefix.resolve())
        else:
            spec = small_graphs.from_pyg(source, folder)
            contents = "".join(checksum(path) for path in sorted(folder.iterdir()))
            home = f"{hashlib.sha256(contents.encode()).hexdigest()}/graphs"
        yield spec, home


def _is_sequence(source: Any) -> bool:
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    # A single PyG graph and an array can be indexed too.
    other = hasattr(source, "stores") or hasattr(source, "shape")
    return indexed and not other and not isinstance(source, str | bytes | Mapping)


def _tu_prefix(source: Any) -> Path | None:
    """`FOLDER/NAME`, for a folder that has `NAME_graph_indicator.txt` and no spec."""
    if not isinstance(source, str | os.PathLike):
        return None
    folder, suffix = Path(source).expanduser(), "_graph_indicator.txt"
    found = sorted(folder.glob(f"*{suffix}")) if folder.is_dir() else []
    if len(found) != 1 or (folder / "graph.yaml").exists():
        return None
    return folder / found[0].name.removesuffix(suffix)
