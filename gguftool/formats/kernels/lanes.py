"""Sixteen float32 values as one Numba value, so that scalar-looking code works on sixteen blocks at once.

Arithmetic and comparisons act lane by lane, and a plain number stands for itself in every lane. LLVM maps the
type onto whatever vectors the CPU has, and sums keep the order written, so every CPU computes the same results.
Arrays must be contiguous; `at` counts elements from their start, and is not checked.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

LANES = 16

# What these names annotate exists only inside compiled code.
Lanes: TypeAlias = Any
Mask: TypeAlias = Any
Emit: TypeAlias = Callable[..., Any]

I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


lanes_type, mask_type = _VectorType("lanes"), _VectorType("lane_mask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(
            manager, numba_type, _FLOATS if numba_type == lanes_type else ir.VectorType(ir.IntType(1), LANES)
        )


def shuffle(builder: Any, first: Any, picks: Sequence[int], second: Any = None) -> Any:
    """Emit a vector of the picked elements of `first` followed by `second`."""
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def _spread(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    convert = builder.sitofp if isinstance(value.type, ir.IntType) else builder.fptrunc
    single = value if value.type == ir.FloatType() else convert(value, ir.FloatType())
    return shuffle(builder, builder.insert_element(ir.Constant(_FLOATS, None), single, I32(0)), [0] * LANES)


def _declare(function: Any, result: Any, emit: Emit, accepts: Sequence[tuple[Any, ...]] = ()) -> Any:
    """Teach Numba a function. `emit` gets the IR builder and each argument: a value, or an array's pointer."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            ours = not accepts or any(isinstance(argument, _VectorType) for argument in arguments)
            return signature(result, *map(types.unliteral, arguments)) if ours else None

    def lower(context: Any, builder: Any, call: Any, arguments: Sequence[Any]) -> Any:
        values = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(call.args, arguments, strict=True)
        ]
        emitted = emit(builder, *values)
        return context.get_dummy_value() if result == types.none else emitted

    for argument_types in accepts or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *argument_types)(lower)
    return Template


class _Primitive:
    def __init__(self, result: Any, emit: Emit) -> None:
        self.emit = emit
        self._numba_type_ = types.Function(_declare(self, result, emit))

    def __call__(self, *arguments: Any) -> Any:
        return self.emit(*arguments)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Numba pickles a closure's variables for its cache key, which must be the same in every process."""
        return str, (self.emit.__name__,)


def primitive(result: Any) -> Callable[[Emit], Callable[..., Any]]:
    """Turn a function that emits LLVM IR into one that kernels call, without its first argument."""
    return lambda emit: _Primitive(result, emit)


def _operator(function: Any, result: Any, emit: Emit, accepts: Sequence[tuple[Any, ...]]) -> None:
    infer_global(function)(_declare(function, result, emit, accepts))


def _binary(result: Any, emit: Emit, *functions: Any) -> None:
    pairs = [(_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)]
    for function in functions:
        _operator(function, result, lambda b, x, y: emit(b, _spread(b, x), _spread(b, y)), pairs)


def _comparison(symbol: str) -> Emit:
    return lambda builder, x, y: builder.fcmp_ordered(symbol, x, y)


def _llvm(builder: Any, name: str, *arguments: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(arguments))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, [_spread(builder, argument) for argument in arguments])


_binary(lanes_type, ir.IRBuilder.fadd, operator.add, operator.iadd)
_binary(lanes_type, ir.IRBuilder.fsub, operator.sub, operator.isub)
_binary(lanes_type, ir.IRBuilder.fmul, operator.mul, operator.imul)
_binary(lanes_type, ir.IRBuilder.fdiv, operator.truediv)
_binary(mask_type, ir.IRBuilder.and_, operator.and_)
_binary(mask_type, ir.IRBuilder.or_, operator.or_)
_binary(mask_type, _comparison("<"), operator.lt)
_binary(mask_type, _comparison("<="), operator.le)
_binary(mask_type, _comparison(">"), operator.gt)
_binary(mask_type, _comparison(">="), operator.ge)
_binary(mask_type, _comparison("=="), operator.eq)
_operator(operator.neg, lanes_type, ir.IRBuilder.fneg, [(_VectorType,)])
_operator(abs, lanes_type, lambda builder, x: _llvm(builder, "fabs", x), [(_VectorType,)])


@primitive(lanes_type)
def splat(builder: Any, number: Any) -> Any:
    return _spread(builder, number)


@primitive(lanes_type)
def where(builder: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return builder.select(mask, _spread(builder, chosen), _spread(builder, otherwise))


@primitive(lanes_type)
def minimum(builder: Any, x: Any, y: Any) -> Any:
    """`y` on a tie, or if either is NaN."""
    return where(builder, builder.fcmp_ordered("<", _spread(builder, x), _spread(builder, y)), x, y)


@primitive(lanes_type)
def maximum(builder: Any, x: Any, y: Any) -> Any:
    """`y` on a tie, or if either is NaN."""
    return where(builder, builder.fcmp_ordered(">", _spread(builder, x), _spread(builder, y)), x, y)


@primitive(lanes_type)
def clamp(builder: Any, x: Any, lowest: Any, highest: Any) -> Any:
    """NaN becomes `lowest`."""
    return minimum(builder, maximum(builder, x, lowest), highest)


@primitive(lanes_type)
def fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """x·y + z, rounded once."""
    return _llvm(builder, "fma", x, y, z)


@primitive(lanes_type)
def rint(builder: Any, x: Any) -> Any:
    return _llvm(builder, "rint", x)


@primitive(lanes_type)
def floor(builder: Any, x: Any) -> Any:
    return _llvm(builder, "floor", x)


@primitive(lanes_type)
def sqrt(builder: Any, x: Any) -> Any:
    return _llvm(builder, "sqrt", x)


@primitive(lanes_type)
def copysign(builder: Any, magnitude: Any, sign: Any) -> Any:
    return _llvm(builder, "copysign", magnitude, sign)


@primitive(lanes_type)
def binade(builder: Any, x: Any) -> Any:
    """The largest power of two that is at most |x|."""
    exponent = builder.and_(builder.bitcast(x, _INTS), ir.Constant(_INTS, [0x7F800000] * LANES))
    return builder.bitcast(exponent, _FLOATS)


def vector_at(builder: Any, array: Any, at: Any, vector_type: Any) -> Any:
    """Emit a pointer to the vector that starts at an element of an array."""
    return builder.bitcast(builder.gep(array, [at]), vector_type.as_pointer())


_BYTES = ir.VectorType(ir.IntType(8), LANES)


@primitive(lanes_type)
def load(builder: Any, floats: Any, at: Any) -> Any:
    return builder.load(vector_at(builder, floats, at, _FLOATS), align=4)


@primitive(types.none)
def store(builder: Any, floats: Any, at: Any, value: Any) -> None:
    builder.store(_spread(builder, value), vector_at(builder, floats, at, _FLOATS), align=4)


@primitive(lanes_type)
def load_bytes(builder: Any, codes: Any, at: Any) -> Any:
    return builder.uitofp(builder.load(vector_at(builder, codes, at, _BYTES), align=1), _FLOATS)


@primitive(types.none)
def store_bytes(builder: Any, codes: Any, at: Any, value: Any) -> None:
    """Store values from 0 to 255, rounded down."""
    builder.store(builder.trunc(builder.fptosi(value, _INTS), _BYTES), vector_at(builder, codes, at, _BYTES), align=1)


@primitive(lanes_type)
def look_up(builder: Any, table: Any, codes: Any, at: Any) -> Any:
    """The entries of a table of 16 floats for 16 codes of 4 bits."""
    entries = load(builder, table, I32(0))
    indices = builder.zext(builder.load(vector_at(builder, codes, at, _BYTES), align=1), _INTS)
    result = ir.Constant(_FLOATS, None)
    for lane in map(I32, range(LANES)):
        entry = builder.extract_element(entries, builder.extract_element(indices, lane))
        result = builder.insert_element(result, entry, lane)
    return result


@primitive(types.float32)
def lane(builder: Any, value: Any, index: Any) -> Any:
    return builder.extract_element(value, index)


@primitive(types.float32)
def total(builder: Any, value: Any) -> Any:
    """The sum of the lanes, added in a fixed order."""
    for half in (8, 4, 2, 1):
        value = builder.fadd(value, shuffle(builder, value, [i ^ half for i in range(LANES)]))
    return lane(builder, value, I32(0))


@primitive(types.none)
def transpose_tile(builder: Any, source: Any, starts: Any, column: Any, tile: Any, at: Any) -> None:
    """Store 16 vectors at `tile[at:]`: lane l of the i-th is `source[starts[l] + column + i]`."""
    firsts = [builder.add(builder.load(builder.gep(starts, [I32(row)])), column) for row in range(LANES)]
    rows = [load(builder, source, first) for first in firsts]
    # Swap the off-diagonal squares of side 8, then 4, 2 and 1.
    for side in (8, 4, 2, 1):
        upper = [i + LANES - side if i & side else i for i in range(LANES)]
        lower = [i + LANES if i & side else i + side for i in range(LANES)]
        for top in (row for row in range(LANES) if not row & side):
            pair = rows[top], rows[top + side]
            rows[top], rows[top + side] = (shuffle(builder, pair[0], picks, pair[1]) for picks in (upper, lower))
    for index, row in enumerate(rows):
        store(builder, tile, builder.add(at, at.type(index * LANES)), row)
