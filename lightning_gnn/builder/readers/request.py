"""The arguments that every reader takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lightning_gnn.builder import limits
from lightning_gnn.builder.sources import hive
from lightning_gnn.builder.sources.files import File
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.errors import InputError, suggest

Columns = dict[str, Any]


@dataclass(frozen=True)
class ReadRequest:
    table: TableSpec
    file: File
    columns: tuple[str, ...] | None  # None: all that it has
    chunk_bytes: int
    from_folders: set[str] = field(default_factory=set)  # reading adds the columns that it lacks

    @property
    def is_part(self) -> bool:
        """Whether the table has other files too, so that this one may be empty."""
        return len(self.table.files) > 1

    @cached_property
    def partition_cells(self) -> dict[str, str]:
        """The requested columns that the file's folders state, and that it may therefore lack."""
        cells = hive.partition_cells(self.file, self.columns or ())
        if len(cells) == len(self.columns or ()):
            return {}  # only a column of the file can tell how many rows there are
        return cells

    def check_list_length(self, column: str, length: int) -> None:
        limits.check_list_length(f"{self.table.place}: column {column!r} of {self.file}", length)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.table.place}: {message}")

    def match(self, present: Sequence[str], advice: str = "") -> dict[str, str]:
        """Map each requested column to its name among `present`, or raise with `advice`.

        Case and padding are ignored, unless there is an exact match. A partition column that the
        file lacks is left out.
        """
        requested = present if self.columns is None else self.columns
        found = {}
        for name in requested:
            same = [other for other in present if other == name]
            if not same:
                same = [other for other in present if folded(other) == folded(name)]
            if not same and name in self.partition_cells:
                continue
            if not same:
                raise self.error(
                    f"{self.file} has no column {name!r}. {suggest(name, present)} {advice}".strip()
                )
            if len(same) > 1:
                raise self.error(f"{self.file} has two columns {name!r}. Rename one.")
            found[name] = same[0]
        return found


def folded(name: str) -> str:
    return name.strip().casefold()
