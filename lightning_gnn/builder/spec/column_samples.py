"""The first values of a column, and what they seem to be, for drafting a spec."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.encoders.numbers import as_names, is_missing, likely_set, parse
from lightning_gnn.builder.readers.decimals import DECIMAL_COMMA, PAIR
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import is_list, is_text
from lightning_gnn.builder.tables.list_cells import Notation, choose_notation, split_cells, survey
from lightning_gnn.graph.float_ids import is_float_type

LABEL_NAMES = r"labels?|y|class|target|topic|is_\w+|\w+_(label|class)"
_AMOUNT_NAMES = r"w|weight|rating|score|amount|value|count|label|y|time|timestamp"
_MAX_NAMES = 10_000  # among which sets are looked for


@dataclass
class ColumnSample:
    """The first values of one column, as a build would read them."""

    name: str
    values: Any
    separator: str | None = None  # that the spec must state
    has_decimal_commas: bool = False

    def is_named(self, pattern: str) -> bool:
        return re.fullmatch(pattern, self.name.strip().lower()) is not None

    @cached_property
    def distinct(self) -> Any:
        """The distinct values as text. A column of lists, nested values or bytes has none."""
        return _distinct(self.values)

    @cached_property
    def distinct_items(self) -> Any:
        """The distinct items of a column of lists, as text."""
        return _distinct(self.values.flatten() if is_list(self.values.type) else self.values[:0])

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The values as numbers, with NaN where one is missing, or None if they are not numbers."""
        flat = self.values
        if is_list(flat.type):
            if len(pc.list_value_length(flat).drop_null().unique()) > 1:
                return None  # sets, and no vectors
            flat = flat.flatten()
        if is_text(flat.type):
            flat = pc.if_else(is_missing(flat), None, flat)
        values, wrong = parse(flat)
        return None if wrong.any() or np.isnan(values).all() else values

    @property
    def missing_words(self) -> list[str]:
        """The words such as NA that stand among its numbers."""
        if self.numbers is None:
            return []
        return self.distinct.filter(is_missing(self.distinct)).to_pylist()

    @property
    def could_be_id(self) -> bool:
        kind = self.values.type
        has_id_type = is_text(kind) or pa.types.is_integer(kind) or is_float_type(kind)
        if not has_id_type or self.values.null_count:
            return False
        if self.numbers is None:
            return is_text(kind)
        if self.numbers.dtype.kind in "iu":
            return True
        is_whole = bool((np.floor(self.numbers) == self.numbers).all())
        return is_whole and not self.is_named(_AMOUNT_NAMES)

    @property
    def is_unique(self) -> bool:
        return self.could_be_id and len(self.distinct) == len(self.values)

    def share_in(self, other: "ColumnSample") -> float:
        """Return the fraction of its distinct values that `other` has too."""
        return pc.mean(pc.is_in(self.distinct, other.distinct)).as_py() or 0.0


def sample_columns(rows: dict[str, Any], is_delimited: bool) -> list[ColumnSample]:
    """Interpret a table's first rows. Only delimited text can have decimal commas."""
    columns = [ColumnSample(name, values) for name, values in rows.items()]
    with_commas = {c.name for c in columns if is_delimited and _fits_decimal_commas(c.values)}
    # A label such as 1,2 is two classes, unless other cells show that commas are decimal.
    pair_labels = {
        c.name
        for c in columns
        if c.name in with_commas and c.is_named(LABEL_NAMES) and _has_only_pairs(c.values)
    }
    has_points = any(_has_decimal_points(column) for column in columns)
    commas_are_decimal = bool(with_commas - pair_labels) and not has_points

    samples = []
    for column in columns:
        if column.name in with_commas and commas_are_decimal:
            values = pc.replace_substring(column.values, ",", ".")
            samples.append(ColumnSample(column.name, values, has_decimal_commas=True))
        elif column.name in with_commas:
            samples.append(_split(column, ","))
        elif is_text(column.values.type):
            samples.append(_with_lists(column))
        else:
            samples.append(column)
    return samples


def _with_lists(column: ColumnSample) -> ColumnSample:
    """Split a column of text if it holds lists, in the way that a label's would be."""
    table = TableSpec(place="init", label=(column.name,))
    notation = choose_notation(table, column.name, survey(table, column.name, column.values))
    if notation:
        lists = ColumnSample(column.name, split_cells(column.values, notation))
        # Stated for sets, which a categorical feature would not always split by itself.
        if lists.numbers is None:
            lists.separator = notation.separator
        return lists
    found = likely_set(column.distinct[:_MAX_NAMES].to_pylist())
    if found:
        return _split(column, found[1])
    return column


def _split(column: ColumnSample, separator: str) -> ColumnSample:
    return ColumnSample(column.name, split_cells(column.values, Notation(separator)), separator)


def _fits_decimal_commas(values: Any) -> bool:
    if not is_text(values.type):
        return False
    has_comma = pc.match_substring_regex(values, DECIMAL_COMMA)
    is_integer = pc.match_substring_regex(values, r"^[+-]?\d+$")
    fits = pc.or_(pc.or_(has_comma, is_integer), is_missing(values))
    return bool(pc.any(has_comma).as_py() and pc.all(fits).as_py())


def _has_only_pairs(values: Any) -> bool:
    commas = values.filter(pc.match_substring(values, ","))
    return bool(pc.all(pc.match_substring_regex(commas, PAIR)).as_py())


def _has_decimal_points(column: ColumnSample) -> bool:
    if not is_text(column.values.type) or column.numbers is None:
        return False
    return bool(pc.any(pc.match_substring(column.values, ".")).as_py())


def _distinct(values: Any) -> Any:
    if pa.types.is_nested(values.type) or "binary" in str(values.type):
        return pa.array([], pa.large_string())
    return as_names(values.unique()).drop_null().unique()
