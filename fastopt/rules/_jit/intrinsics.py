"""LLVM-level operations that Numba does not offer.

Each function receives the Numba types of its arguments, and returns a signature and a code generator.
Compiled code calls it without the first argument. Numba's compiler objects are untyped, hence `Any`.
"""

from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils

intrinsic: Callable[[Callable[..., Any]], Any] = numba.extending.intrinsic

STACK_BUFFER_ELEMENTS = 9 * 128  # A chunk of the parameter and of up to 8 slots.


@intrinsic
def demote_scalar(typing_context: Any, value: Any, other: Any) -> Any:
    """Cast a real `value` to float32 if `other` is float32, and otherwise return it unchanged."""
    is_demoted = other == types.float32 and isinstance(value, types.Float | types.Integer | types.Boolean)
    result_type = types.float32 if is_demoted else value

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = context.cast(builder, arguments[0], value, result_type)
        context.nrt.incref(builder, result_type, result)
        return result

    return result_type(value, other), generate_code


@intrinsic
def prefetch_element(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Prefetch `pointer[index]`, which may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(builder.gep(arguments[0], arguments[1:]), cgutils.voidptr_t)
        int32 = cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        is_write, locality, is_data = int32(0), int32(3), int32(1)
        builder.call(function, [address, is_write, locality, is_data])

    return types.none(pointer, index), generate_code


@intrinsic
def get_magnitude_bits(typing_context: Any, value: Any) -> Any:
    """Return the bits of `abs(value)` as an integer, which orders NaN above infinity.

    LLVM vectorizes a maximum over these integers, but not one over floats.
    """
    result_type = types.Integer.from_bitwidth(value.bitwidth)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integer = ir.IntType(value.bitwidth)
        return builder.and_(builder.bitcast(arguments[0], integer), integer(result_type.maxval))

    return result_type(value), generate_code


@intrinsic
def allocate_on_stack(typing_context: Any, pointer: Any) -> Any:
    """Return a pointer of the same type as `pointer` to `STACK_BUFFER_ELEMENTS` elements on the stack."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(pointer.dtype), size=STACK_BUFFER_ELEMENTS)

    return pointer(pointer), generate_code


@intrinsic
def try_call(typing_context: Any, function: Any, argument_tuple: Any) -> Any:
    """Return `(raised, function(*argument_tuple))`. A `try` statement would prevent vectorization."""
    compiled = function.dispatcher.overloads[argument_tuple.types]
    result_type = types.Tuple([types.boolean, compiled.signature.return_type])

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.add_linking_libs([compiled.library])
        status, result = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, cgutils.unpack_tuple(builder, arguments[1])
        )
        return context.make_tuple(builder, result_type, [status.is_error, result])

    return result_type(function, argument_tuple), generate_code
