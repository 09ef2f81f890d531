"""NumPy's `.npy` files. They are mapped, and never unpickled."""

import math
import tokenize
import warnings
from pathlib import Path

import numpy as np

from lightning_gnn.builder import limits
from lightning_gnn.errors import InputError
from lightning_gnn.graph.file_maps import map_read_only


def map_array(path: Path, name: object, check_width: bool = True) -> np.ndarray:
    """Map a `.npy` file read-only. Messages call it `name`."""
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd headers, which are then refused or harmless
            if np.lib.format.read_magic(file) == (1, 0):
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
            start = file.tell()
            size = path.stat().st_size
    except (
        OSError,
        ValueError,
        TypeError,
        SyntaxError,
        RecursionError,
        tokenize.TokenError,
    ) as error:
        raise InputError(f"{name} is not a NumPy array: {error!s:.200}. Use `np.save`.") from None
    if dtype.kind not in "biufU" or dtype.char == "g" or not shape or min(shape) < 0:
        raise InputError(f"{name} holds {dtype} of shape {shape}. Give rows of numbers or text.")
    if check_width and not 0 < math.prod(shape[1:]) <= limits.FEATURE_WIDTH:
        raise InputError(
            f"{name} has the shape {shape}. Give a row for each row of the table, of 1 to "
            f"{limits.FEATURE_WIDTH:,} numbers."
        )
    end = start + math.prod(shape) * dtype.itemsize
    if end != size or max(shape) > limits.NODES:
        raise InputError(
            f"{name} ends at byte {size:,}, but its shape {shape} ends at byte {end:,}. Save or "
            "copy it again."
        )
    if end == start:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, map_read_only(path), start, order="F" if fortran else "C")
