"""Compile a kernel to an object file. This is the only module that imports Numba, and a warm run never imports it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from gguftool.formats.kernels import lanes
from gguftool.formats.kernels.jit import ENTRY, Emit, Kind, target_machine

# No fast-math: every operation is IEEE's, in the order written, so that each CPU gives the same bytes.
_OPTIONS = {
    "error_model": "numpy",
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}

_ADDRESS, _SIZES = ir.IntType(8).as_pointer(), ir.IntType(64).as_pointer()
# What follows the object header in a NumPy array: data, dimensions, shape, strides. It is part of NumPy's stable ABI.
_ARRAY_FIELDS = ir.LiteralStructType([_ADDRESS, ir.IntType(32), _SIZES, _SIZES])


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, vector: Any) -> None:
        super().__init__(f"lanes_of_{vector.element}")
        self.vector = vector


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: _Vector) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _declare(function: Any, result: Any, emit: Emit, accepts: Sequence[tuple[Any, ...]] = ()) -> Any:
    """Teach Numba a function. `emit` gets the IR builder and each argument: a value, or an array's pointer."""
    returned = {lanes.NOTHING: types.none, lanes.FLOAT: types.float32}.get(result) or _Vector(result)

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            ours = not accepts or any(isinstance(argument, _Vector) for argument in arguments)
            return signature(returned, *map(types.unliteral, arguments)) if ours else None

    def lower(context: Any, builder: Any, call: Any, arguments: Sequence[Any]) -> Any:
        values = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(call.args, arguments, strict=True)
        ]
        emitted = emit(builder, *values)
        return context.get_dummy_value() if returned == types.none else emitted

    for argument_types in accepts or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *argument_types)(lower)
    return Template


def _declare_operators() -> None:
    pairs = [(_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)]
    for table, accepts in ((lanes.UNARY, [(_Vector,)]), (lanes.BINARY, pairs)):
        for operator, (result, emit) in table.items():
            infer_global(operator)(_declare(operator, result, lanes.on_vectors(emit), accepts))


_declare_operators()


def primitive_type(primitive: object, result: Any, emit: Emit) -> Any:
    template = _declare(primitive, result, emit)
    cpu_target.target_context.refresh()
    return types.Function(template)


@cache
def _dispatcher(function: Callable[..., Any]) -> Any:
    return numba.njit(**_OPTIONS)(function)


def function_type(function: Callable[..., Any]) -> Any:
    return numba.typeof(_dispatcher(function))


def object_code(function: Callable[..., Any], kinds: Kind) -> bytes:
    dispatcher, arguments = _dispatcher(function), tuple(map(_numba_type, kinds))
    dispatcher.compile(arguments)
    module = llvm.parse_assembly(dispatcher.inspect_llvm(arguments))
    module.link_in(llvm.parse_assembly(str(_entry_module(dispatcher.overloads[arguments]))))
    _, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return bytes(target_machine(cpu, features).emit_object(module))


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind[0], type):
        return types.BaseTuple.from_types([_numba_type(item) for item in kind[1:]], kind[0])
    dtype, dimensions, contiguous = kind
    element = numba.from_dtype(dtype)
    return types.Array(element, dimensions, "C" if contiguous else "A") if dimensions else element


def _entry_module(compiled: Any) -> Any:
    """The entry reads the arrays' fields straight from their objects, which the caller holds: it needs no GIL."""
    context, arguments = compiled.target_context, compiled.signature.args
    module = context.create_module(ENTRY)
    entry = ir.Function(module, ir.FunctionType(ir.IntType(32), [_ADDRESS]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    items = cgutils.pointer_add(builder, entry.args[0], tuple.__basicsize__, _ADDRESS.as_pointer())
    arrays = (builder.load(cgutils.gep(builder, items, position)) for position in count())
    values = [_unboxed(context, builder, argument, arrays) for argument in arguments]
    callee = context.declare_function(module, compiled.fndesc)
    status, _ = context.call_conv.call_function(builder, callee, types.none, arguments, values)
    builder.ret(builder.zext(status.is_error, ir.IntType(32)))
    return module


def _unboxed(context: Any, builder: Any, numba_type: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        return context.make_tuple(builder, numba_type, [_unboxed(context, builder, t, arrays) for t in numba_type])
    fields = builder.load(cgutils.pointer_add(builder, next(arrays), object.__basicsize__, _ARRAY_FIELDS.as_pointer()))
    data, _, shape, strides = cgutils.unpack_tuple(builder, fields)
    element = getattr(numba_type, "dtype", numba_type)
    data = builder.bitcast(data, context.get_data_type(element).as_pointer())
    if not isinstance(numba_type, types.Array):
        return context.unpack_value(builder, element, data)
    shape, strides = (
        [builder.load(cgutils.gep(builder, sizes, axis)) for axis in range(numba_type.ndim)]
        for sizes in (shape, strides)
    )
    array = context.make_array(numba_type)(context, builder)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=element.bitwidth // 8, meminfo=None)
    return array._getvalue()
