"""Lists that are written into one cell of text, as `[0.5, 1.5]`, `{a,b}` or `0.5;1.5`.

How a column is split depends on all of its cells: `survey` collects the `Traits` of each part,
`choose_notation` decides, and `split_cells` applies the decision.
"""

import ast
import re
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.spec.fields import TableSpec
from lightning_gnn.builder.tables.chunks import mask
from lightning_gnn.errors import InputError
from lightning_gnn.graph.ids import contains_any

SPACES = " "  # any run of white space
# A tuple needs Python's spelling, as (1,234) is how accountants write a negative number.
_BRACKETED = r"^(\[[^\[\]]*\]|\{[^{}]*\}|\([^()]*(, [^()]*|,)\)|\(\)|set\(\))$"
_BOOLEANS = r"^\{((t|f|NULL)(,(t|f|NULL))*)?\}$"  # as Postgres writes an array of them
_MAPPING = r"""^\{\s*("[^"]*"|'[^']*'|\d+)\s*:"""
_NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)|true|false|none|null"
_NUMBERS_ONLY = rf"(?i)^[\s,;]*(({_NUMBER})([\s,;]+|$))*$"
# 1,5 and 1,234,567.5 and 1.234,5
_COMMA_NUMBER = r"^[+-]?(\d*,\d+|\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)$"
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"  # as NumPy 2 prints the items of a list
_NULL_ITEMS = ("nan", "NaN", "None", "null", "NULL")
_QUOTED_ITEM = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""


class Traits(Flag):
    """What some cell of a column has."""

    NONE = 0
    BRACKETS = auto()
    NO_BRACKETS = auto()
    QUOTED_ITEMS = auto()
    WORDS = auto()
    SEMICOLON = auto()
    BAR = auto()
    COMMA = auto()
    NO_BOOLEANS = auto()
    COMMA_NUMBER = auto()  # commas that may be part of one number


class Notation(NamedTuple):
    separator: str
    has_quotes: bool = False
    has_decimal_commas: bool = False
    has_booleans: bool = False


_SEPARATORS = {Traits.SEMICOLON: ";", Traits.BAR: "|", Traits.COMMA: ","}  # by precedence


def survey(table: TableSpec, column: str, cells: Any) -> Traits:
    """Return the traits of some of a column's cells, which are text."""
    if _holds_numbers(table, column):
        if not contains_any(cells, b"[{;,"):
            return Traits.NONE  # spares plain numbers the patterns below
    else:
        cells = cells.unique()
    bracketed = _is_bracketed(cells)
    contents = _contents(cells, bracketed)
    masks = {
        Traits.BRACKETS: bracketed,
        Traits.NO_BRACKETS: pc.invert(bracketed),
        Traits.QUOTED_ITEMS: pc.and_(bracketed, pc.match_substring_regex(cells, "[\"']")),
        Traits.WORDS: pc.invert(pc.match_substring_regex(contents, _NUMBERS_ONLY)),
        Traits.NO_BOOLEANS: pc.invert(pc.match_substring_regex(cells, _BOOLEANS)),
        Traits.COMMA_NUMBER: pc.match_substring_regex(cells, _COMMA_NUMBER),
    }
    for trait, separator in _SEPARATORS.items():
        masks[trait] = pc.match_substring(cells, separator)
    found = Traits.NONE
    for trait, has_trait in masks.items():
        if pc.any(has_trait).as_py():
            found |= trait
    return found


def choose_notation(table: TableSpec, column: str, traits: Traits) -> Notation | None:
    """Decide how a feature's or label's cells are split. None means that they are no lists."""
    separator: str | None
    if column in table.separators:
        separator = table.separators[column]
    elif column in table.label and table.label_kind == "class":
        return None
    else:
        separator = _evident_separator(table, column, traits)
    if not separator:
        return None
    decimal_commas = table.decimal == "," and separator != "," and Traits.WORDS not in traits
    booleans = Traits.BRACKETS in traits and Traits.NO_BOOLEANS not in traits
    if column not in table.label and not _holds_numbers(table, column):
        booleans = False  # categories
    return Notation(separator, Traits.QUOTED_ITEMS in traits, decimal_commas, booleans)


def _evident_separator(table: TableSpec, column: str, traits: Traits) -> str | None:
    separator = next((mark for trait, mark in _SEPARATORS.items() if trait in traits), None)
    is_label = column in table.label
    is_multilabel = is_label and table.label_kind == "multilabel"
    has_words = Traits.WORDS in traits
    may_be_numbers = is_label or _holds_numbers(table, column)

    if Traits.BRACKETS in traits and Traits.NO_BRACKETS not in traits:
        if Traits.QUOTED_ITEMS in traits:
            return ","
        if separator:
            return separator
        if may_be_numbers and not has_words:
            return SPACES
        return "," if is_multilabel else None  # a name in brackets, such as [deleted]
    if is_multilabel:
        return separator
    if not may_be_numbers or has_words:
        return None
    if Traits.BRACKETS in traits:
        return separator or SPACES
    if separator == "," and Traits.COMMA_NUMBER in traits:
        return None
    return separator


def _holds_numbers(table: TableSpec, column: str) -> bool:
    """Return whether a column must hold numbers, where another may hold names."""
    if column in table.label:
        return len(table.label) > 1 or table.label_kind == "regression"
    return column in table.numeric_columns


def split_cells(cells: Any, notation: Notation) -> Any:
    """Convert text to lists of text. An empty cell is null, and `[]` is a list without items."""
    bracketed = _is_bracketed(cells)
    cells = _contents(cells, bracketed)
    if notation.has_quotes:
        return _split_quoted(cells, notation.separator)
    if notation.has_booleans:
        cells = pc.replace_substring(pc.replace_substring(cells, "t", "1"), "f", "0")
    if notation.has_decimal_commas:
        cells = pc.replace_substring(cells, ",", ".")

    cells = pc.utf8_trim_whitespace(cells)
    if notation.separator == SPACES:
        lists = pc.utf8_split_whitespace(cells)
    else:
        lists = pc.split_pattern(cells, notation.separator)
    items = pc.utf8_trim_whitespace(lists.flatten())
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)

    # Nothing after the last separator is no item, as in `[]`, `(1,)` and `a|b|`.
    ends_empty = np.zeros(len(cells), bool)
    last_items = np.cumsum(lengths)[lengths > 0] - 1
    is_empty = mask(pc.equal(items, ""))
    ends_empty[lengths > 0] = is_empty[last_items]
    if ends_empty.any():
        kept = np.ones(len(items), bool)
        kept[last_items] = ~is_empty[last_items]
        items = items.filter(kept)
        lengths -= ends_empty
    # Only in brackets is None a null. In `None|Mild` it is a name.
    is_null_word = mask(pc.is_in(items, pa.array(_NULL_ITEMS, items.type)))
    is_null = mask(pc.equal(items, "")) | (is_null_word & np.repeat(mask(bracketed), lengths))
    if is_null.any():
        items = pc.if_else(is_null, None, items)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return pa.LargeListArray.from_arrays(offsets, items, mask=cells.is_null())


def _is_bracketed(cells: Any) -> Any:
    bracketed = pc.match_substring_regex(cells, _BRACKETED)
    return pc.and_not(bracketed, pc.match_substring_regex(cells, _MAPPING))


def _contents(cells: Any, bracketed: Any) -> Any:
    """Return the cells without the brackets around them."""
    if not pc.any(bracketed).as_py():
        return cells
    contents = pc.if_else(pc.equal(cells, "set()"), "", pc.utf8_slice_codeunits(cells, 1, -1))
    if contains_any(contents, b"("):
        contents = pc.replace_substring_regex(contents, _NUMPY_SCALAR, r"\1")
    return pc.if_else(bracketed, contents, cells)


def _split_quoted(cells: Any, separator: str) -> Any:
    """Split lists as Python, JSON and Postgres write them, with separators inside of quotes."""
    marks = re.escape(separator)
    item = re.compile(rf"({_QUOTED_ITEM})|([^\s{marks}][^{marks}]*)", re.DOTALL)
    encoded = cells.dictionary_encode()
    lists = []
    for cell in encoded.dictionary.to_pylist():
        items: list[str | None] = []
        for quoted, bare in item.findall(cell):
            if quoted:
                items.append(_unquote(quoted))
            else:
                items.append(None if bare.strip() in _NULL_ITEMS else bare.strip())
        lists.append(items)
    return pa.array(lists, pa.large_list(pa.large_string())).take(encoded.indices)


def _unquote(quoted: str) -> str:
    if "\\" not in quoted:
        return quoted[1:-1]
    try:
        text = ast.literal_eval(quoted)
        # JSON escapes a character beyond 16 bits as two halves.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except (SyntaxError, ValueError):
        raise InputError(
            f"The list item {quoted:.60} has a backslash that begins no known escape. Export the "
            "lists as JSON, or as a Parquet column of lists."
        ) from None
