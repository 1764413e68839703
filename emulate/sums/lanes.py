"""Short vectors for compiled code, so that the GEMM's speed does not hang on what LLVM chooses to vectorise.

`+`, `-` and `*` work on two vectors, or on a vector and a number. Nothing here is contracted or reordered.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from emulate.jit import intrinsic

LANES = 32
EXPONENT_OF_ZERO = -400  # So low that no product with a zero ever has the largest exponent.


class SimdLanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"SimdLanes({dtype})")


@register_model(SimdLanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: SimdLanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


def _integers(bits: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(bits), LANES)


def _constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * LANES)


def _operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments as vectors of the result's type: a number fills all lanes."""
    lanes = signature.return_type
    vector = context.get_value_type(lanes)

    def fill(value: Any, kind: Any) -> Any:
        number = context.cast(builder, value, kind, lanes.dtype)
        first = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _constant(_integers(32), 0))

    return [
        value if kind == lanes else fill(value, kind) for value, kind in zip(arguments, signature.args, strict=True)
    ]


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    @type_callable(operation)
    def _(context: Any) -> Any:
        return lambda x, y: x if isinstance(x, SimdLanes) and (x == y or isinstance(y, types.Number)) else None

    @lower_builtin(operation, SimdLanes, types.Any)
    def _(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prefix = "f" if isinstance(signature.return_type.dtype, types.Float) else ""
        return getattr(builder, prefix + instruction)(*_operands(context, builder, signature, arguments))


_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")


def _llvm(name: str) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _operands(context, builder, signature, arguments)
        dtype, vector = signature.return_type.dtype, operands[0].type
        full_name = f"llvm.{name}.v{LANES}{dtype.name[0]}{dtype.bitwidth}"
        kind = ir.FunctionType(vector, [vector] * len(operands))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), operands)

    return generate


maximum = intrinsic(lambda typing, x, y: (x(x, y), _llvm("smax")))
minimum = intrinsic(lambda typing, x, y: (x(x, y), _llvm("smin")))
truncate = intrinsic(lambda typing, x: (x(x), _llvm("trunc")))
round_to_even = intrinsic(lambda typing, x: (x(x), _llvm("rint")))
fused_multiply_add = intrinsic(lambda typing, x, y, z: (x(x, y, z), _llvm("fma")))
fill = intrinsic(lambda typing, x: (SimdLanes(x)(x), lambda *call: _operands(*call)[0]))


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    matrix = context.make_array(kind)(context, builder, arguments[0])
    item = cgutils.get_item_pointer(context, builder, kind, matrix, arguments[1:3])
    return builder.bitcast(item, context.get_value_type(SimdLanes(kind.dtype)).as_pointer())


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + LANES] of a dense matrix, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments), align=1)

    return SimdLanes(matrix.dtype)(matrix, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _pointer(context, builder, signature, arguments), align=1)

    return types.none(matrix, types.intp, types.intp, SimdLanes(matrix.dtype)), generate


@intrinsic
def convert(typing: Any, x: Any, to: Any) -> Any:
    """Floats as np.float32 or np.float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cast = builder.fpext if to.dtype == types.float64 else builder.fptrunc
        return cast(arguments[0], context.get_value_type(signature.return_type))

    return SimdLanes(to.dtype)(x, to), generate


@intrinsic
def exponents(typing: Any, x: Any, least: Any) -> Any:
    """max(floor(log2 |x|), least) as int16, or EXPONENT_OF_ZERO. `least` may not lie below x's normal range."""
    width = x.dtype.bitwidth
    fraction_bits, bias = {32: (23, 127), 64: (52, 1023)}[width]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, short = _integers(width), _integers(16)
        unsigned = builder.shl(builder.bitcast(arguments[0], wide), _constant(wide, 1))
        field = builder.trunc(builder.lshr(unsigned, _constant(wide, fraction_bits + 1)), short)
        lanes = signature.return_type
        unbiased = builder.sub(field, _constant(short, bias))
        raised = _llvm("smax")(context, builder, lanes(lanes, least), [unbiased, arguments[1]])
        is_zero = builder.icmp_unsigned("==", unsigned, _constant(wide, 0))
        return builder.select(is_zero, _constant(short, EXPONENT_OF_ZERO), raised)

    return SimdLanes(types.int16)(x, least), generate


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> Any:
    """As float64, for exponents within its normal range."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = _integers(64)
        field = builder.add(builder.sext(arguments[0], wide), _constant(wide, 1023))
        return builder.bitcast(builder.shl(field, _constant(wide, 52)), context.get_value_type(signature.return_type))

    return SimdLanes(types.float64)(exponent), generate


@intrinsic
def round_to_odd(typing: Any, nearest: Any, error: Any) -> Any:
    """nearest + error in float64, rounded so that rounding it again to fewer bits counts as rounding once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, floats = _integers(64), arguments[0].type
        bits, error_bits = (builder.bitcast(argument, wide) for argument in arguments)
        overshot = builder.lshr(builder.xor(bits, error_bits), _constant(wide, 63))
        odd = builder.or_(builder.sub(bits, overshot), _constant(wide, 1))
        inexact = builder.fcmp_ordered("!=", arguments[1], _constant(floats, 0.0))
        return builder.bitcast(builder.select(inexact, odd, bits), floats)

    return nearest(nearest, error), generate
