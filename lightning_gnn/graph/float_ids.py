"""Ids that a tool has typed as floating or decimal numbers, such as `12.0` and `1.2E7`."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.graph.ids import contains_any

# From this size on, a float of so many bits may be its neighbour rounded.
_FIRST_INEXACT = {16: 2**11, 32: 2**24, 64: 2**53}
# An exponent needs a point or a sign beside it, as 12e3 may be a hash. 1,000 is no decimal.
_FLOAT = r"^-?((0|[1-9]\d*)(\.\d+|,00?)|\d([.,]\d+[eE]\+?|[eE]\+)\d{1,3})$"
# Begins as a float does, but is no whole one: 12.5 and 0,1, and versions such as 2.0.1.
_FRACTION = r"^-?\d+[.,](\d*[1-9]\d*$|\d+[^\deE])"
# How spreadsheets show a number of 12 digits or more, and then save it.
_SPREADSHEET = r"^-?\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)$"


def is_float_type(kind: Any) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def as_integer_ids(ids: Any) -> Any:
    """Write the exact whole numbers among floats, decimals or text as integers.

    Floats become int64, with null for any other. In text and decimals, other ids stay as text.
    """
    if pa.types.is_decimal(ids.type):
        return _decimals_as_integers(ids)
    values = _float_values(ids)
    is_exact = (np.floor(values) == values) & ~_is_rounded(ids, values) & ~is_fraction(ids)
    integers = pa.array(np.where(is_exact, values, 0).astype(np.int64), mask=~is_exact)
    if is_exact.all() or pa.types.is_floating(ids.type):
        return integers
    return pc.coalesce(integers.cast(pa.large_string()), ids.cast(pa.large_string()))


def _decimals_as_integers(ids: Any) -> Any:
    try:
        return ids.cast(pa.int64())
    except pa.ArrowInvalid:  # some are larger, and ids of any size are kept as text
        return pc.replace_substring_regex(
            ids.cast(pa.large_string()), r"^(-?\d+)\.0+$|^(0)E-\d+$", r"\1\2"
        )


def is_fraction(ids: Any) -> np.ndarray:
    """Return a mask of the ids that begin as numbers do, but are no whole ones."""
    if pa.types.is_floating(ids.type):
        values = _float_values(ids)
        return np.floor(values) < values
    if pa.types.is_decimal(ids.type):
        return _mask(pc.not_equal(pc.round(ids, round_mode="towards_zero"), ids))
    if not contains_any(ids, b".,"):
        return np.zeros(len(ids), bool)
    return _mask(pc.match_substring_regex(ids, _FRACTION))


def is_rounded(ids: Any) -> np.ndarray:
    """Return a mask of the ids that went through a float which may not have held them."""
    if pa.types.is_decimal(ids.type):
        return np.zeros(len(ids), bool)
    return _is_rounded(ids, _float_values(ids))


def is_float_text(ids: Any) -> np.ndarray:
    """Return a mask of the texts that are spelled as floats."""
    if not contains_any(ids, b".,+"):
        return np.zeros(len(ids), bool)
    return _mask(pc.match_substring_regex(ids, _FLOAT))


def _is_rounded(ids: Any, values: np.ndarray) -> np.ndarray:
    if pa.types.is_floating(ids.type):
        return np.abs(values) >= _FIRST_INEXACT[ids.type.bit_width]
    rounded = np.abs(values) >= _FIRST_INEXACT[64]
    if contains_any(ids, b"+"):
        rounded |= _mask(pc.match_substring_regex(ids, _SPREADSHEET))
    return rounded


def _float_values(ids: Any) -> np.ndarray:
    """Return floats, or text that is spelled as such, as float64. Anything else is NaN."""
    if pa.types.is_floating(ids.type):
        return ids.to_numpy(zero_copy_only=False).astype(np.float64)
    values = np.full(len(ids), np.nan)
    is_float = is_float_text(ids)
    if is_float.any():
        floats = pc.replace_substring(ids.filter(is_float), ",", ".")
        values[is_float] = floats.cast(pa.float64()).to_numpy()
    return values


def _mask(array: Any) -> np.ndarray:
    return array.fill_null(False).to_numpy(zero_copy_only=False)
