"""Compiles a formula for one element into the block function that `_kernels/step/sweep.pxi` calls.

Numba supports neither a variable number of arrays nor of results, so the loop's source is generated for each
rule. The loop stores results unconditionally and restores the rare non-finite ones afterwards, because a
select before the store would wait for each division.
"""

import math
import re
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from fastopt.rules._jit import intrinsics
from fastopt.rules._jit.promotion import create_dispatcher

CHUNK_ELEMENTS = 128  # Prefetching and the check for non-finite results happen once per chunk.
CACHE_LINE_BYTES = 64
PREFETCH_DISTANCE_BYTES = 3072

_BLOCK_TEMPLATE = """
def update_block(count, param, grad, slots, scalars, next_grad):
    {load_slots}
    {load_scalars}
    has_error, backup = 0, allocate_on_stack(param)
    for start in range(0, count, {chunk_elements}):
        for offset in range(0, {chunk_elements}, {line_elements}):
            prefetch_element(next_grad, start + offset); {prefetch_outputs}
        max_bits, chunk_size = get_magnitude_bits(real(0)), min(count - start, {chunk_elements})
        for offset in range(chunk_size):
            i = start + offset
            {back_up_outputs}
            raised, result = try_call(formula, (param[i], grad[i], {arguments}))
            {outputs}, = values = {values},
            max_bits = max(max_bits, {magnitude_bits})
        for offset in range(chunk_size if max_bits >= get_magnitude_bits(real(inf)) else 0):
            i = start + offset
            if not ({is_finite}):
                has_error = 1; {restore_outputs}
    return has_error
"""


def compile_formula(formula: FunctionType, slot_count: int, scalar_count: int) -> list[Any]:
    """Return the `numba.cfunc` block functions for float32 and float64, or raise `TypeError`."""
    dispatcher = create_dispatcher(formula, 2 + slot_count)
    block_functions = []
    for real in (types.float32, types.float64):
        argument_types = (real,) * (2 + slot_count) + (types.float64,) * scalar_count
        return_type = _infer_return_type(dispatcher, argument_types, 1 + slot_count)
        source = _generate_source(
            slot_count, scalar_count, real.bitwidth // 8, isinstance(return_type, types.BaseTuple)
        )
        namespace = {**vars(intrinsics), "formula": dispatcher, "real": real, "inf": math.inf}
        exec(source, namespace)
        pointer = types.CPointer(real)
        signature = types.intc(
            types.intp, pointer, pointer, types.CPointer(pointer), types.CPointer(types.float64), pointer
        )
        block_functions.append(numba.cfunc(signature, error_model="numpy")(namespace["update_block"]))
    return block_functions


def _generate_source(slot_count: int, scalar_count: int, itemsize: int, returns_tuple: bool) -> str:
    slots = [f"slot{index}" for index in range(slot_count)]
    scalars = [f"scalar{index}" for index in range(scalar_count)]
    arrays = ["param", *slots]
    outputs = [f"{array}[i]" for array in arrays]
    backups = [f"backup[{index * CHUNK_ELEMENTS} + offset]" for index in range(len(arrays))]
    results = [f"result[{index}]" for index in range(len(arrays))] if returns_tuple else ["result"]
    distance = PREFETCH_DISTANCE_BYTES // itemsize
    return _BLOCK_TEMPLATE.format(
        chunk_elements=CHUNK_ELEMENTS,
        line_elements=CACHE_LINE_BYTES // itemsize,
        load_slots="; ".join(f"{slot} = slots[{index}]" for index, slot in enumerate(slots)),
        load_scalars="; ".join(f"{scalar} = scalars[{index}]" for index, scalar in enumerate(scalars)),
        prefetch_outputs="; ".join(
            f"prefetch_element({array}, start + offset + {distance})" for array in arrays
        ),
        back_up_outputs="; ".join(map("{} = {}".format, backups, outputs)),
        restore_outputs="; ".join(map("{} = {}".format, outputs, backups)),
        arguments=", ".join([*outputs[1:], *scalars]),
        outputs=", ".join(outputs),
        values=", ".join(f"real(inf) if raised else real({result})" for result in results),
        magnitude_bits=", ".join(f"get_magnitude_bits(values[{index}])" for index in range(len(arrays))),
        is_finite=" and ".join(f"abs({output}) < inf" for output in outputs),
    )


def _infer_return_type(
    dispatcher: Any, argument_types: tuple[types.Type, ...], result_count: int
) -> types.Type:
    """Compile the formula, and check that it returns `result_count` real numbers."""
    name = dispatcher.py_func.__name__
    try:
        dispatcher.compile(argument_types)
    except (NumbaError, UnsupportedBytecodeError) as error:
        cause = re.sub(r"\x1b\[\d*m", "", str(error))  # Remove Numba's terminal colors.
        raise TypeError(f"{name} cannot be compiled for {argument_types[0]} elements: {cause}") from None
    return_type = dispatcher.overloads[argument_types].signature.return_type
    result_types = list(return_type) if isinstance(return_type, types.BaseTuple) else [return_type]
    are_real = all(isinstance(item, types.Float | types.Integer | types.Boolean) for item in result_types)
    if len(result_types) != result_count or not are_real:
        raise TypeError(
            f"{name} must return {result_count} real number{'s' * (result_count > 1)}, the new parameter "
            f"and then each slot, but returns {return_type}"
        )
    return return_type
