"""How kernels are compiled, and the LLVM intrinsics that they share."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from lightning_gnn.private_apis import njit_without_refcounts

LINE = 64  # bytes of a cache line
_BYTES = ir.IntType(8).as_pointer()
_INT = ir.IntType(32)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL, and keep the machine code on disk.

    Numba tries `NUMBA_CACHE_DIR`, the install directory and the user's cache directory in turn.
    """
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        _warn_uncached()
        return numba.njit(function, nogil=True, error_model="numpy")


def inlined(function: Callable[..., Any]) -> Any:
    """For kernels' inner loops. It may not allocate, and so counts no references to its arrays."""
    return njit_without_refcounts(function, nogil=True, error_model="numpy", forceinline=True)


def reassociated(function: Callable[..., Any]) -> Any:
    """As `inlined`, for a sum that may be taken in any order, and so by whole vectors."""
    options = {"nogil": True, "error_model": "numpy", "forceinline": True}
    return njit_without_refcounts(function, fastmath={"reassoc"}, **options)


def pasted(function: Callable[..., Any]) -> Any:
    """For loops that must be vectorised. Optimised apart first, they would be unrolled instead."""
    return numba.njit(function, nogil=True, error_model="numpy", inline="always")


@functools.cache
def _warn_uncached() -> None:
    warnings.warn(
        "lightning_gnn found no writable directory for its compiled kernels, so each process "
        "compiles them again. Set NUMBA_CACHE_DIR to a writable directory.",
        stacklevel=3,
    )


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _BYTES)


def _prefetch_with(locality: int) -> Any:
    @intrinsic
    def start_loading(_: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            place = address(context, builder, signature.args[0], args[0], args[1])
            kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT, _INT, _INT])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(function, [place, _INT(0), _INT(locality), _INT(1)])

        return types.void(array, types.int64), generate

    return start_loading


# Start loading a flat element of a contiguous array. Any index is safe: it cannot fault.
prefetch = _prefetch_with(3)
# The same into an outer cache, which can have more reads from main memory in flight.
prefetch_far = _prefetch_with(1)


@intrinsic
def copy_bytes(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """`count` bytes from the flat element `start` of `source` to `to` of `target`, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        destination = address(context, builder, signature.args[0], args[0], args[1])
        origin = address(context, builder, signature.args[2], args[2], args[3])
        cgutils.raw_memcpy(builder, destination, origin, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


@intrinsic
def stream_line(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
    """`copy_bytes` of one line, to an aligned place, past the cache. Follow them with a `fence`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(_INT, LINE // 4).as_pointer()
        destination = address(context, builder, signature.args[0], args[0], args[1])
        origin = address(context, builder, signature.args[2], args[2], args[3])
        value = builder.load(builder.bitcast(origin, line), align=1)
        store = builder.store(value, builder.bitcast(destination, line), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(target, types.int64, source, types.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    """Makes streamed lines visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate
