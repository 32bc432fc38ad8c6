"""A Numba compiler pass that keeps a formula's arithmetic in float32, and hoists its divisions.

Under Numba's promotion rules, one float64 literal or hyperparameter makes the rest of an expression float64,
which halves the vector width. The pass applies NumPy's rule instead: a scalar takes the precision of the
element.
"""

import operator
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import numba
from numba.core import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.untyped_passes import IRProcessing

from fastopt.rules._jit.intrinsics import demote_scalar

PROMOTING_FUNCTIONS = ("min", "max", "minimum", "maximum", "fmin", "fmax", "copysign", "hypot")

# Numba gives a pass no options, so the pass looks this up by function.
_element_argument_counts: WeakKeyDictionary[FunctionType, int] = WeakKeyDictionary()


def create_dispatcher(formula: FunctionType, element_argument_count: int) -> Any:
    """Return a Numba dispatcher for `formula`, of which the leading arguments vary by element."""
    # Numba would evaluate the annotations, which may name what only a type checker imports.
    unannotated = FunctionType(
        formula.__code__, formula.__globals__, formula.__name__, closure=formula.__closure__
    )
    _element_argument_counts[unannotated] = element_argument_count
    return numba.njit(
        unannotated, error_model="numpy", pipeline_class=_FormulaCompiler, forceinline=True, boundscheck=True
    )


@register_pass(mutates_CFG=False, analysis_only=False)
class _WeakScalarPass(FunctionPass):  # type: ignore[misc]
    _name = "fastopt_weak_scalars"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        function_ir = state.func_ir
        invariants = _find_invariants(function_ir, _element_argument_counts[state.func_id.func])
        for block in function_ir.blocks.values():
            statements, block.body = block.body, []
            for statement in statements:
                if isinstance(getattr(statement, "value", None), ir.Expr):
                    statement.value = _rewrite_expression(function_ir, block, statement.value, invariants)
                block.append(statement)
        function_ir._definitions = build_definitions(function_ir.blocks)
        return True


class _FormulaCompiler(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_WeakScalarPass, IRProcessing)
        pipeline.finalize()
        return [pipeline]


def _find_invariants(function_ir: ir.FunctionIR, element_argument_count: int) -> set[str]:
    """Return the names of the variables that have no data dependency on the element arguments."""
    assignments = [item for block in function_ir.blocks.values() for item in block.find_insts(ir.Assign)]
    varying: set[str] = set()
    dependents = {
        assignment.target.name
        for assignment in assignments
        if isinstance(assignment.value, ir.Arg) and assignment.value.index < element_argument_count
    }
    while dependents - varying:
        varying |= dependents
        dependents = {
            assignment.target.name
            for assignment in assignments
            if any(variable.name in varying for variable in assignment.list_vars())
        }
    return {assignment.target.name for assignment in assignments} - varying


def _rewrite_expression(
    function_ir: ir.FunctionIR, block: ir.Block, expression: Any, invariants: set[str]
) -> Any:
    """Return the replacement of `expression`, and append the statements that it needs to `block`."""
    if expression.op == "call" and _get_callee_name(function_ir, expression) in PROMOTING_FUNCTIONS:
        expression.args = _demote_operands(block, expression.args)
    if expression.op not in ("binop", "inplace_binop"):
        return expression
    if _is_integer_power(function_ir, expression):
        # Demote the result instead of the exponent, so that the power remains a few multiplications.
        power = _append_assignment(block, expression, expression.loc)
        return _demote_operands(block, [power, expression.lhs])[0]
    is_division = expression.fn in (operator.truediv, operator.itruediv)
    if is_division and expression.rhs.name in invariants and expression.lhs.name not in invariants:
        expression = _multiply_by_reciprocal(block, expression)
    expression.lhs, expression.rhs = _demote_operands(block, [expression.lhs, expression.rhs])
    return expression


def _get_callee_name(function_ir: ir.FunctionIR, call: Any) -> str | None:
    callee = guard(get_definition, function_ir, call.func)
    if isinstance(callee, ir.Expr) and callee.op == "getattr":
        return str(callee.attr)
    return str(callee.name) if isinstance(callee, ir.Global) else None


def _is_integer_power(function_ir: ir.FunctionIR, operation: Any) -> bool:
    exponent = guard(get_definition, function_ir, operation.rhs)
    is_power = operation.fn in (operator.pow, operator.ipow)
    return is_power and isinstance(exponent, ir.Const) and isinstance(exponent.value, int)


def _multiply_by_reciprocal(block: ir.Block, division: Any) -> Any:
    """Rewrite `a / b` as `a * (1 / b)`. LLVM then hoists the division, a rule's slowest operation."""
    location = division.loc
    one = _append_assignment(block, ir.Const(1.0, location), location)
    reciprocal = _append_assignment(
        block, ir.Expr.binop(operator.truediv, one, division.rhs, location), location
    )
    return ir.Expr.binop(operator.mul, division.lhs, reciprocal, location)


def _demote_operands(block: ir.Block, operands: list[ir.Var]) -> list[ir.Var]:
    """Return variables that hold the operands, cast to float32 if any of them is float32."""
    location = operands[0].loc
    function = _append_assignment(block, ir.Global("demote_scalar", demote_scalar, location), location)
    for other in operands.copy():
        operands = [
            _append_assignment(block, ir.Expr.call(function, [operand, other], (), location), location)
            for operand in operands
        ]
    return operands


def _append_assignment(block: ir.Block, value: Any, location: ir.Loc) -> ir.Var:
    variable = block.scope.redefine("$weak", location)
    block.append(ir.Assign(value, variable, location))
    return variable
