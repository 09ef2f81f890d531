"""Unchecked arithmetic on one cache line of floats, by flat positions.

Left to itself, LLVM sums rows through memory and with a scalar remainder, which is half as fast.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from lightning_gnn.kernels.cpu.jit import LINE, address

_INT = ir.IntType(32)


def _line_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    line = ir.VectorType(context.get_value_type(kind.dtype), 8 * LINE // kind.dtype.bitwidth)
    return builder.bitcast(address(context, builder, kind, array, index), line.as_pointer())


def _times(builder: Any, values: Any, factor: Any) -> Any:
    first = builder.insert_element(values.type(ir.Undefined), factor, _INT(0))
    everywhere = ir.VectorType(_INT, values.type.count)(None)
    return builder.fmul(values, builder.shuffle_vector(first, first, everywhere))


@intrinsic
def scale_line(_: Any, target: Any, to: Any, source: Any, start: Any, factor: Any) -> Any:
    """`target[to:] = factor * source[start:]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = builder.load(_line_at(context, builder, source, *args[2:4]), align=1)
        destination = _line_at(context, builder, target, *args[:2])
        builder.store(_times(builder, values, args[4]), destination, align=1)

    return types.void(target, types.int64, source, types.int64, target.dtype), generate


@intrinsic
def add_lines(
    _: Any,
    total: Any,
    at: Any,
    h: Any,
    column: Any,
    starts: Any,
    weights: Any,
    first: Any,
    last: Any,
) -> Any:
    """`total[at:] += weights[e] * h[starts[e] + column:]` for e from `first` to `last`, in order.

    `weights` may be None.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def item(number: int, index: Any) -> Any:
            array = context.make_array(signature.args[number])(context, builder, args[number])
            return builder.load(builder.gep(array.data, [index]))

        destination = _line_at(context, builder, total, *args[:2])
        register = cgutils.alloca_once_value(builder, builder.load(destination, align=1))
        with cgutils.for_range_slice(builder, *args[6:], args[6].type(1)) as (edge, _):
            origin = _line_at(context, builder, h, args[2], builder.add(item(4, edge), args[3]))
            values = builder.load(origin, align=1)
            values = values if weights == types.none else _times(builder, values, item(5, edge))
            builder.store(builder.fadd(builder.load(register), values), register)
        builder.store(builder.load(register), destination, align=1)

    index = types.int64
    return types.void(total, index, h, index, starts, weights, index, index), generate
