"""Reading sorted rows of a file in few aligned requests, without the GIL."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from lightning_gnn.kernels.cpu.jit import copy_bytes, kernel

ALIGN = 4096  # what direct I/O asks of offsets, sizes and buffers
_GAP = 3 * ALIGN  # reading this much between two rows costs less than another request


@intrinsic
def _pread(_: Any, descriptor: Any, buffer: Any, at: Any, count: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[1])(context, builder, args[1]).data
        long = ir.IntType(64)
        kind = ir.FunctionType(long, [ir.IntType(32), data.type, long, long])
        function = cgutils.get_or_insert_function(builder.module, kind, "pread")
        return builder.call(function, [args[0], builder.gep(data, [args[2]]), args[3], args[4]])

    return types.int64(types.int32, buffer, types.int64, types.int64, types.int64), generate


@kernel
def read_rows(
    descriptor: int,
    header: int,
    width: int,
    rows: np.ndarray,
    places: np.ndarray,
    bounce: np.ndarray,
    out: np.ndarray,
) -> int:
    """Put the `width` bytes of each of the ascending `rows` at its place in `out`.

    `bounce` is aligned, and holds a row and two blocks. Returns the offset of a failed read, or -1.
    """
    i = 0
    while i < len(rows):
        start, j = (header + rows[i] * width) // ALIGN * ALIGN, i + 1
        while j < len(rows) and (rows[j] - rows[j - 1] - 1) * width <= _GAP:
            if header + (rows[j] + 1) * width - start > len(bounce):
                break
            j += 1
        needed, done = header + (rows[j - 1] + 1) * width - start, 0
        size = (needed + ALIGN - 1) // ALIGN * ALIGN
        while done < needed:
            count = _pread(np.int32(descriptor), bounce, done, size - done, start + done)
            if count <= 0:
                return start + done
            done += count
        for k in range(i, j):
            copy_bytes(out, places[k] * width, bounce, header + rows[k] * width - start, width)
        i = j
    return -1
