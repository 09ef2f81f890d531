"""One column's part of a feature: as it is, filled and standardised, or as categories."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder import limits
from lightning_gnn.builder.encoders.numbers import (
    NumberColumn,
    as_names,
    check_flat,
    likely_set,
    null_among_lists,
    ordered,
    warn_of_respellings,
)
from lightning_gnn.builder.spec.fields import Recipe
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors, is_list, mask
from lightning_gnn.distributed.hosts import Hosts
from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import find_ids

log = logging.getLogger(__name__)


class ColumnPasses(NamedTuple):
    """The ways to iterate over this machine's rows of a table."""

    all_rows: Callable[[Sequence[str], int], Iterator[Chunk]]
    # Each chunk comes with a mask of its training rows. None in a build for inference.
    training: Callable[[Sequence[str]], Iterator[tuple[Chunk, np.ndarray]]] | None
    hosts: Hosts


class PlainColumn:
    """A column of numbers that is used as it is, and the base class of the other columns.

    `known` is what the build of `encode_like` has `learned` about the column.
    """

    def __init__(self, name: str, recipe: Recipe, row_errors: RowErrors, known: Any) -> None:
        self.name = name
        self.known = known if recipe != Recipe() else None
        self.learned: dict[str, Any] = {}
        self._recipe = recipe
        self._row_errors = row_errors
        filled = recipe.fill is not None
        self._numbers = NumberColumn(name, row_errors, may_be_empty=filled, missing_words=filled)

    @property
    def width(self) -> int:
        return self._numbers.width or 1

    @property
    def is_integer(self) -> bool:
        return self._numbers.is_integer

    @property
    def range(self) -> tuple[float, float]:
        return self._numbers.low, self._numbers.high

    def observe(self, chunk: Chunk) -> None:
        self._numbers.read(chunk)

    def merge(self, other: Any) -> None:
        self._numbers.merge(other._numbers)

    def check(self, place: str) -> None:
        self._numbers.check_width(place)

    def learn(self, place: str, passes: ColumnPasses) -> None:
        """Compute what `read` needs to know about the whole column. This is collective."""

    def read(self, chunk: Chunk) -> np.ndarray:
        return self._numbers.read(chunk)

    def _take_known(self, place: str, keys: set[str]) -> bool:
        """Reuse `known`, which must have these keys. Returns whether there was anything."""
        if self.known and set(self.known) != keys:
            raise InputError(
                f"{place}: the rules for {self.name!r} differ from those of `encode_like`, which "
                f"has {sorted(self.known)}. Keep the spec's rules as they were."
            )
        self.learned = dict(self.known or {})
        return bool(self.known)


class ScaledColumn(PlainColumn):
    """A column of numbers that is filled, standardised or both.

    The statistics are those of the training rows, or of all rows if the table has no split.
    """

    @property
    def is_integer(self) -> bool:
        return False

    @property
    def range(self) -> tuple[float, float]:
        low, high = super().range
        # NaN stands for a missing value, which becomes the fill value.
        extremes = np.array([[float(value)] * self.width for value in (low, high, np.nan)])
        extremes = self._apply(extremes)
        return float(np.nanmin(extremes)), float(np.nanmax(extremes))

    def learn(self, place: str, passes: ColumnPasses) -> None:
        fill = self._recipe.fill
        standardize = self._recipe.standardize
        keys = set()
        if fill is not None:
            keys.add("fill")
        if standardize:
            keys.update(("mean", "std"))
        if self._take_known(place, keys):
            width = len(next(iter(self.learned.values())))
            if width != self.width:
                raise InputError(
                    f"{place}: {self.name!r} has {self.width} values, but had {width}."
                )
            return
        mean = None
        if standardize or fill == "mean":
            mean = self._mean(place, passes, lambda values: values)
        if fill is not None:
            self.learned["fill"] = _rounded(np.full(self.width, mean if fill == "mean" else fill))
        if standardize:
            std = np.sqrt(self._mean(place, passes, lambda values: (values - mean) ** 2))
            constant = std <= 1e-12 * np.abs(np.asarray(mean))
            self.learned |= {"mean": _rounded(mean), "std": _rounded(np.where(constant, 1, std))}

    def read(self, chunk: Chunk) -> np.ndarray:
        return self._apply(self._numbers.read(chunk).astype(np.float64))

    def _apply(self, values: np.ndarray) -> np.ndarray:
        if "fill" in self.learned:
            values = np.where(np.isnan(values), self.learned["fill"], values)
        return (values - self.learned.get("mean", 0)) / self.learned.get("std", 1)

    def _mean(self, place: str, passes: ColumnPasses, term: Callable[[Any], Any]) -> np.ndarray:
        """Return the mean of `term(values)` over the training rows that have a value.

        It sums row by row within a file and then by file, so the size of chunks does not matter.
        """
        if not passes.training:
            raise InputError(
                f"{place}: {self.name!r} needs the statistics of the training split, which a "
                "build for inference lacks. Give `encode_like=CHECKPOINT`."
            )
        sums: dict[int, np.ndarray] = {}  # by a file's first row: the totals and the counts
        for chunk, is_training in passes.training([self.name]):
            values = term(self._numbers.read(chunk)[is_training].astype(np.float64))
            terms = np.stack([np.nan_to_num(values), ~np.isnan(values)], 1)
            file_start = chunk.table_row - chunk.file_row
            before = sums.get(file_start, np.zeros((2, self.width)))
            sums[file_start] = np.concatenate([before[None], terms]).cumsum(0)[-1].copy()
        all_sums: list[tuple[int, np.ndarray]] = []
        for machine_sums in passes.hosts.gather(sums):
            all_sums += machine_sums.items()
        overall = np.zeros((2, self.width))
        for _, file_sums in sorted(all_sums, key=lambda item: item[0]):
            overall += file_sums
        total, count = overall
        if not count.all():
            raise InputError(
                f"{place}: no training row has a value of {self.name!r}. Check the column and "
                "the split, or leave this column out of `features`."
            )
        return total / count


class CategoricalColumn(PlainColumn):
    """A column of categories. It is encoded one-hot, or multi-hot if its cells are lists."""

    def __init__(
        self, name: str, recipe: Recipe, row_errors: RowErrors, known: Any, has_separator: bool
    ) -> None:
        super().__init__(name, recipe, row_errors, known)
        self._has_separator = has_separator
        self._names: set[str] = set() if recipe.fill is None else {str(recipe.fill)}

    @property
    def width(self) -> int:
        return max(len(self.learned["categories"]), 1)

    @property
    def is_integer(self) -> bool:
        return False

    def observe(self, chunk: Chunk) -> None:
        if self._recipe.fill is None:
            empty = mask(chunk.columns[self.name].is_null(nan_is_null=True))
            fix = "Name a category for those, as in `fill: unknown`."
            self._row_errors.add(chunk, self.name, empty, "a missing value", fix)
        if len(self._names) <= limits.CATEGORIES:
            _, names = self._values(chunk)
            self._names.update(names.drop_null().unique().to_pylist())

    def merge(self, other: Any) -> None:
        self._names |= other._names

    def learn(self, place: str, passes: ColumnPasses) -> None:
        if self._take_known(place, {"categories"}):
            new = sorted(self._names - set(map(str, self.learned["categories"])))
            if new:
                message = "%s: %r has %d new categories, such as %r. Each is encoded as zeros."
                log.warning(message, place, self.name, len(new), new[0])
        elif len(self._names) > limits.CATEGORIES:
            raise InputError(
                f"{place}: {self.name!r} has over {limits.CATEGORIES:,} categories. If it holds "
                "numbers or vectors, remove `categorical`; if lists, give its `separator`; if "
                "names, make it a node type with a relation."
            )
        else:
            self.learned = {"categories": ordered(self._names)}
            self._warn_of_lists(place)
            warn_of_respellings(place, self.name, self._names)
        self._categories = pa.array(map(str, self.learned["categories"]), pa.large_string())

    def _warn_of_lists(self, place: str) -> None:
        null = null_among_lists(self._names)
        if null:
            message = (
                "%s: %r has %r among lists, so each list is one category. List it in `missing`."
            )
            log.warning(message, place, self.name, null)
        found = None if self._has_separator else likely_set(self._names)
        if found:
            log.warning(
                "%s: %r has the category %.60r. If that is a list, give the column `separator: "
                '"%s"`; if not, `separator: false`.',
                place,
                self.name,
                *found,
            )

    def read(self, chunk: Chunk) -> np.ndarray:
        rows, names = self._values(chunk)
        found = find_ids(names, self._categories)
        out = np.zeros((chunk.size, self.width), np.uint8)
        out[rows[found >= 0], found[found >= 0]] = 1
        if self._recipe.fill is not None:
            fill = str(self._recipe.fill)
            categories = self._categories.to_pylist()
            if fill in categories:
                empty = mask(chunk.columns[self.name].is_null(nan_is_null=True))
                out[empty, categories.index(fill)] = 1
        return out

    def _values(self, chunk: Chunk) -> tuple[np.ndarray, Any]:
        """Flatten the column, and return the row and the name of each value."""
        array = chunk.columns[self.name]
        rows = np.arange(chunk.size)
        if is_list(array.type):
            rows = np.repeat(rows, pc.list_value_length(array).fill_null(0).to_numpy())
            array = array.flatten()
        check_flat(chunk, self.name, array)
        return rows, as_names(array)


def _rounded(values: Any) -> list[float]:
    """Round to 12 digits, so that the order of the rows does not show in the result."""
    return [float(f"{value:.12g}") for value in values]
