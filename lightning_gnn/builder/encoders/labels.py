"""Labels: telling classes from targets, and encoding them as `LabelSchema` describes."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.encoders.base import Encoder
from lightning_gnn.builder.encoders.numbers import (
    NULL_WORDS,
    THOUSANDS,
    NumberColumn,
    as_names,
    as_text,
    check_flat,
    is_integer,
    is_missing,
    likely_set,
    null_among_lists,
    ordered,
    parse,
    warn_of_respellings,
)
from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors, is_list, mask
from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import find_ids
from lightning_gnn.graph.schema import LabelSchema

log = logging.getLogger(__name__)
MAX_CLASSES = 1 << 20


class LabelEncoder(Encoder):
    """Reads labels as names (classes, or lists of them) or as numbers (targets, or 0s and 1s).

    Which it is depends on the whole table, so `observe` gathers the evidence for both.
    """

    schema: LabelSchema

    def __init__(self, spec: TableSpec, row_errors: RowErrors, like: Mapping[str, Any]) -> None:
        super().__init__(spec.label, row_errors)
        self._kind = spec.label_kind
        self._like = like
        self._has_separator = any(column in spec.separators for column in spec.label)
        self._float_dtype: np.dtype[Any] = np.dtype(
            np.float64 if spec.dtype == "float64" else np.float32
        )
        self._number_errors = RowErrors()  # they count only if the labels turn out to be numbers
        self._numbers = [
            NumberColumn(column, self._number_errors, may_be_empty=True) for column in spec.label
        ]
        self._names: set[str] = set()
        self._lengths: set[int] = set()
        self._has_floats = False
        self._has_words = False
        self._is_binary = True
        self._classes: pa.Array | None = None  # stays None if the labels are numbers

    def observe(self, chunk: Chunk) -> None:
        for column in self._numbers:
            column.read(chunk)
            array = chunk.columns[column.name]
            if is_list(array.type):
                self._lengths.update(pc.list_value_length(array).drop_null().unique().to_pylist())
                array = array.flatten()
            check_flat(chunk, column.name, array)
            distinct = as_text(array).drop_null().unique()
            values, wrong = parse(distinct)
            is_floating = pa.types.is_floating(array.type)
            if not is_floating:
                numbers, _ = parse(distinct.filter(~wrong))
                is_floating = numbers.dtype == float
            self._has_floats |= bool(is_floating and (~wrong).any())
            self._has_words |= bool((wrong & ~is_missing(distinct)).any())
            self._is_binary &= bool(np.isin(values, (0, 1)).all())
            if len(self._names) <= MAX_CLASSES:
                self._names.update(as_names(distinct).to_pylist())

    def merge(self, other: Any) -> None:
        for column, theirs in zip(self._numbers, other._numbers):
            column.merge(theirs)
        self._number_errors.found += other._number_errors.found
        self._names |= other._names
        self._lengths |= other._lengths
        self._has_floats |= other._has_floats
        self._has_words |= other._has_words
        self._is_binary &= other._is_binary

    @property
    def fill_value(self) -> Any:
        return -1 if self.schema.kind == "class" else np.nan

    def finish(self, place: str) -> None:
        several = len(self.columns) > 1
        lists = self._numbers[0].is_list
        # A row of 0s and 1s, rather than a list of class names.
        multi_hot = self._is_binary and (several or (lists and len(self._lengths) == 1))
        if self._kind:
            kind = self._kind
        elif multi_hot:
            kind = "multilabel"
        elif several or (self._has_floats and not self._has_words):
            kind = "regression"
        elif lists:
            kind = "multilabel"
        else:
            kind = "class"

        if kind == "regression" or (kind == "multilabel" and multi_hot):
            self._finish_numbers(place, kind)
        elif several or lists != (kind == "multilabel"):
            raise InputError(
                f"{place}: the label {list(self.columns)} cannot be of kind {kind!r}. Classes take "
                "one value a row; multi-label takes a list of classes, or 0s and 1s. For a list in "
                "one cell, give the label's `separator`."
            )
        else:
            self._finish_names(place, kind)

    def _finish_numbers(self, place: str, kind: str) -> None:
        self._number_errors.check(place)
        for column in self._numbers:
            column.check_width(place)
            if max(column.high, -column.low) > float(np.finfo(self._float_dtype).max):
                raise InputError(
                    f"{place}: the label {column.name!r} has values that overflow "
                    f"{self._float_dtype}. Scale them, or set `dtype: float64`."
                )
        is_guessed = kind == "regression" and not self._kind
        if is_guessed and len(self.columns) > 1 and self._names == {"-1", "0", "1"}:
            log.warning(
                "%s: the labels are regressed. If -1 is a blank, set `missing: [-1]`.", place
            )
        elif is_guessed and len(self.columns) == 1 and all(map(is_integer, self._names)):
            log.warning(
                "%s: the label %r has only whole numbers, but as floats, so it is regressed. "
                "For classes, write `label: {column: NAME, kind: class}`.",
                place,
                self.columns[0],
            )
        size = sum(column.width or 1 for column in self._numbers)
        lists = any(column.is_list for column in self._numbers)
        self.dtype = self._float_dtype
        self.shape = (size,) if lists or size > 1 else ()
        classes = tuple(range(size)) if lists else self.columns
        self.schema = LabelSchema(kind, size, classes if kind == "multilabel" else ())

    def _finish_names(self, place: str, kind: str) -> None:
        if len(self._names) > MAX_CLASSES:
            raise InputError(
                f"{place}: the label {self.columns[0]!r} has over {MAX_CLASSES:,} classes. "
                "Check that it is the right column. If it holds amounts, write "
                "`label: {column: NAME, kind: regression}`."
            )
        names = sorted(self._names)
        if not self._kind:
            if kind == "class" and not self._has_separator:
                self._check_not_lists(place, names)
            self._check_guess(place, names)
        warn_of_respellings(place, self.columns[0], names)
        own_classes = ordered(names)
        classes = self._like.get(kind, own_classes)
        self.uses_encode_like = classes != own_classes
        unknown = sorted(self._names - set(map(str, classes)))
        if unknown:
            raise InputError(
                f"{place}: the label {self.columns[0]!r} has {len(unknown):,} class(es) that the "
                f"model does not know, such as {unknown[0]!r}. Check their spelling. If they are "
                "new, train anew, or remove `label` from the spec to predict without scoring."
            )
        self._classes = pa.array([str(name) for name in classes], pa.large_string())
        self.schema = LabelSchema(kind, len(classes), tuple(classes))
        single = kind == "class"
        self.dtype = np.dtype(np.int64) if single else self._float_dtype
        self.shape = () if single else (len(classes),)

    def _check_not_lists(self, place: str, names: list[str]) -> None:
        """Refuse classes that are more likely several classes or numbers in one cell."""
        column = self.columns[0]
        null = null_among_lists(names)
        if null:
            raise InputError(
                f"{place}: the label {column!r} has {null!r} among lists. If that stands for "
                "an unlabelled row, list it in `missing`."
            )
        printed = [name for name in names if re.match(r"\[\[|(tensor|array)\(\[|c\(.*,", name)]
        if printed:
            raise InputError(
                f"{place}: the label {column!r} has {printed[0]!r:.60}. Export it as a flat list, "
                f"such as [1, 2]. If it is one class, write `label: {{column: {column}, kind: "
                "class}`."
            )
        amounts = [name for name in names if re.fullmatch(THOUSANDS, name)]
        if amounts:
            raise InputError(
                f"{place}: the label {column!r} has {amounts[0]!r}. Export the numbers with no "
                "mark between thousands."
            )
        found = likely_set(names)
        if found and not {part.strip() for part in found[0].split(found[1])} & set(names):
            message = (
                '%s: the label %r has the class %.60r. If that is a list, set `separator: "%s"`.'
            )
            log.warning(message, place, column, *found)
            found = None  # as no part stands alone, it may well be a name such as "Salem, OR"
        for name in names:
            numbers = re.fullmatch(r"-?[\d.]+([,;| ]) *-?[\d.]+([,;| ]+-?[\d.]+)*", name)
            if numbers and not found:
                found = name, numbers[1]
        if found:
            name, separator = found
            raise InputError(
                f"{place}: the label {column!r} has {name!r:.60}, which may be a list. For a "
                f"multilabel or a vector, write `label: {{column: {column}, separator: "
                f'"{separator}"}}`. If it is one class, add `kind: class` instead. If it is one '
                "number, export it with a decimal point and no other mark; `decimal` applies to "
                "delimited text only."
            )

    def _check_guess(self, place: str, names: list[str]) -> None:
        """Refuse numbers with a few words among them, which are more likely damaged than names."""
        words = [name for name in names if not re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", name)]
        decimal_commas = all(re.fullmatch(r"-?\d+,\d+", word) for word in words)
        mean_missing = len(words) < len(names) and all(word.lower() in NULL_WORDS for word in words)
        mostly_numbers = 2 * len(words) < len(names)
        if words and (decimal_commas or mean_missing or mostly_numbers):
            raise InputError(
                f"{place}: the label {self.columns[0]!r} has {words[0]!r} among numbers. If that "
                "stands for an unlabelled row, list it in `missing`. If it is a number, write it "
                "plainly. Only if it is a class too, write `label: {column: NAME, kind: class}`."
            )
        nulls = [word for word in words if word in ("NA", "N/A", "#N/A", "NULL", "nan", "\\N")]
        if nulls:
            message = "%s: the label %r is a class. If it means unlabelled, list it in `missing`."
            log.warning(message, place, nulls[0])
        if len(names) > 20 and all(
            re.fullmatch(r"-?[$€£] ?[\d.,]+|-?[\d.,]+ ?[%$€£]", n) for n in names
        ):
            message = "%s: each amount, such as %r, is a class. To regress them, remove their unit."
            log.warning(message, place, names[0])
        if "-1" in names and "0" in names and "-2" not in names:
            log.warning(
                "%s: the label -1 is a class. If it means unlabelled, set `missing: [-1]`.", place
            )

    def encode(self, chunk: Chunk) -> np.ndarray:
        out = np.zeros((chunk.size, self.schema.size if self.shape else 1), self.dtype)
        array = chunk.columns[self.columns[0]]
        if self._classes is None:
            out[:] = np.concatenate([column.read(chunk) for column in self._numbers], axis=1)
        elif self.schema.kind == "class":
            out[:, 0] = find_ids(as_names(array), self._classes)
        else:
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            rows = np.repeat(np.arange(chunk.size), lengths)
            found = find_ids(as_names(array.flatten()), self._classes)
            out[rows[found >= 0], found[found >= 0]] = 1
            out[mask(array.is_null())] = np.nan
        return out.reshape(chunk.size, *self.shape)
