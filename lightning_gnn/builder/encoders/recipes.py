"""One column's part of a feature: as it is, filled and standardised, or as categories."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder import limits
from lightning_gnn.builder.encoders.numbers import NumberColumn, as_names, check_flat, ordered
from lightning_gnn.builder.spec.fields import Recipe
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors, is_list, mask
from lightning_gnn.distributed.hosts import Hosts
from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import find_ids

log = logging.getLogger(__name__)


class ColumnPasses(NamedTuple):
    """Over this machine's rows of a table."""

    every: Callable[[Sequence[str], int], Iterator[Chunk]]
    # With a mark on each row of the training split. None in a build for inference.
    training: Callable[[Sequence[str]], Iterator[tuple[Chunk, np.ndarray]]] | None
    hosts: Hosts


class Plain:
    """`known` is what an earlier build has `learned` of the column."""

    def __init__(self, name: str, recipe: Recipe, row_errors: RowErrors, known: Any) -> None:
        self.name, self.known = name, known if recipe != Recipe() else None
        self.learned: dict[str, Any] = {}
        self._recipe, self._row_errors, filled = recipe, row_errors, recipe.fill is not None
        self._numbers = NumberColumn(name, row_errors, filled, filled)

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

    def absorb(self, other: Any) -> None:
        self._numbers.absorb(other._numbers)

    def learn(self, place: str, passes: ColumnPasses) -> None:
        """Collective."""

    def read(self, chunk: Chunk) -> np.ndarray:
        return self._numbers.read(chunk)

    def _take_known(self, place: str, keys: set[str]) -> bool:
        if self.known and set(self.known) != keys:
            raise InputError(
                f"{place}: the rules for {self.name!r} differ from those of `encode_like`, which "
                f"has {sorted(self.known)}. Keep the spec's rules as they were."
            )
        self.learned = dict(self.known or {})
        return bool(self.known)


class Scaled(Plain):
    """Statistics are of the values that the training rows have; of all rows without a split."""

    @property
    def is_integer(self) -> bool:
        return False

    @property
    def range(self) -> tuple[float, float]:
        ends = np.array(
            [[float(end)] * self.width for end in super().range] + [[np.nan] * self.width]
        )
        ends = self._apply(ends)
        return float(np.nanmin(ends)), float(np.nanmax(ends))

    def learn(self, place: str, passes: ColumnPasses) -> None:
        fill, standardize = self._recipe.fill, self._recipe.standardize
        if self._take_known(
            place, {*["fill"] * (fill is not None), *["mean", "std"] * standardize}
        ):
            if (width := len(next(iter(self.learned.values())))) != self.width:
                raise InputError(
                    f"{place}: {self.name!r} has {self.width} values, but had {width}."
                )
            return
        mean = self._mean(place, passes, lambda v: v) if standardize or fill == "mean" else None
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
        """Summed row by row within a file and then by file, so alike in any chunks."""
        if not passes.training:
            raise InputError(
                f"{place}: {self.name!r} needs the statistics of the training split, which a "
                "build for inference lacks. Give `encode_like=CHECKPOINT`."
            )
        sums: dict[int, np.ndarray] = {}
        for chunk, is_training in passes.training([self.name]):
            values = term(self._numbers.read(chunk)[is_training].astype(np.float64))
            terms = np.stack([np.nan_to_num(values), ~np.isnan(values)], 1)
            before = sums.get(file := chunk.table_row - chunk.file_row, np.zeros((2, self.width)))
            sums[file] = np.concatenate([before[None], terms]).cumsum(0)[-1].copy()
        found = [item for theirs in passes.hosts.gather(sums) for item in theirs.items()]
        ordered_sums = (each for _, each in sorted(found, key=lambda item: item[0]))
        total, count = sum(ordered_sums, np.zeros((2, self.width)))
        if not count.all():
            raise InputError(
                f"{place}: no training row has a value of {self.name!r}. Remove the column, or "
                "give `fill` a number."
            )
        return total / count


class Categories(Plain):
    """A 1 for the row's value, or for each of a list."""

    def __init__(self, name: str, recipe: Recipe, row_errors: RowErrors, known: Any) -> None:
        super().__init__(name, recipe, row_errors, known)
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
            self._names.update(self._values(chunk)[1].drop_null().unique().to_pylist())

    def absorb(self, other: Any) -> None:
        self._names |= other._names

    def learn(self, place: str, passes: ColumnPasses) -> None:
        if self._take_known(place, {"categories"}):
            if new := sorted(self._names - set(map(str, self.learned["categories"]))):
                message = "%s: %r has %d new categories, such as %r. Each is encoded as zeros."
                log.warning(message, place, self.name, len(new), new[0])
        elif len(self._names) > limits.CATEGORIES:
            raise InputError(
                f"{place}: {self.name!r} has over {limits.CATEGORIES:,} categories. Merge the rare "
                "ones, or make it a node type with a relation."
            )
        else:
            self.learned = {"categories": ordered(self._names)}
        self._known = pa.array(map(str, self.learned["categories"]), pa.large_string())

    def read(self, chunk: Chunk) -> np.ndarray:
        rows, names = self._values(chunk)
        found, out = find_ids(names, self._known), np.zeros((chunk.size, self.width), np.uint8)
        out[rows[found >= 0], found[found >= 0]] = 1
        if (fill := self._recipe.fill) is not None and str(fill) in (
            known := self._known.to_pylist()
        ):
            out[
                mask(chunk.columns[self.name].is_null(nan_is_null=True)), known.index(str(fill))
            ] = 1
        return out

    def _values(self, chunk: Chunk) -> tuple[np.ndarray, Any]:
        array, rows = chunk.columns[self.name], np.arange(chunk.size)
        if is_list(array.type):
            rows = np.repeat(rows, pc.list_value_length(array).fill_null(0).to_numpy())
            array = array.flatten()
        check_flat(chunk, self.name, array)
        return rows, as_names(array)


def _rounded(values: Any) -> list[float]:
    """To 12 digits, which hides the order of the rows."""
    return [float(f"{value:.12g}") for value in values]
