"""Folding operators into the recipes of weights that are stored apart, and writing a recipe out as operators again."""

import math
from collections.abc import Callable

import tvm
from tvm import relax

from tcsched._compiler.graph.bit_fields import PACK, UNPACK
from tcsched._compiler.graph.checks import WEIGHT_VARIABLE, check_nonzero
from tcsched._compiler.graph.deferred import (
    IF_FITTING,
    NARROWED,
    STORED,
    DeferredArray,
    is_deferred,
    operands_of,
    operator_of,
    recipe_of,
)
from tcsched._compiler.graph.exprs import (
    dims_of,
    dtype_of,
    is_constant,
    is_static,
    is_tensor,
    op_name,
    rebuilt,
    shape_of,
    variables_of,
)
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

_OVERFLOWS = "would overflow float16, which ends at 65504, with any batch norm folded in"


def deferred_result(graph: Graph, var: Expr, call: Expr, most_new_elements: int) -> Expr | None:
    """`call` as a deferred weight, if it reads one and otherwise only constants, and does not grow too much."""
    if not any(is_deferred(graph.value(arg)) for arg in graph.arguments(call)):
        return None
    args, shape = [as_recipe(graph, arg) for arg in call.args], shape_of(var)
    if any(arg is None for arg in args) or shape is None or not is_static(shape):
        return None
    step = rebuilt(call, args)
    read = sum(math.prod(dims_of(operand)) for operand in operands_of(step))
    may_grow = op_name(call) in (UNPACK, PACK)  # on the way to another packed layout
    fits = may_grow or math.prod(shape) <= max(most_new_elements, read)
    return DeferredArray.of(step).as_call() if fits and math.prod(shape) else None


def as_recipe(graph: Graph, arg: Expr) -> Expr | None:
    """An argument as a step of a recipe takes it. None if it is known only at run time."""
    value = graph.value(arg)
    if isinstance(value, relax.Tuple):
        fields = [as_recipe(graph, field) for field in value.fields]
        return None if any(field is None for field in fields) else relax.Tuple(fields)
    if is_tensor(value):
        return recipe_of(value) if is_deferred(value) else value if is_constant(value) else None
    sizes = value.values if isinstance(value, relax.ShapeExpr) else [value]
    return value if all(tvm.ir.is_prim_expr(size) and not variables_of(size) for size in sizes) else None


def emit_recipe(builder: relax.BlockBuilder, weight: Expr, stored: Callable[[Expr], Expr]) -> Expr:
    """Bind each step that makes a deferred weight. `stored` gives the tensor for a call of `stored_weight`."""
    emitted: dict[Expr, Expr] = {}

    def emit(step: Expr) -> Expr:
        if isinstance(step, relax.Tuple):
            return relax.Tuple(list(map(emit, step.fields)))
        if not (name := operator_of(step)):
            return step
        if step not in emitted:
            if name == STORED:
                emitted[step] = stored(step)
            elif name == NARROWED:
                wide = emit(step.args[0])
                emitted[step] = _if_fitting(builder, builder.emit(relax.op.astype(wide, "float16")), wide)
            elif name == IF_FITTING:
                emitted[step] = _if_fitting(builder, *map(emit, step.args))
            else:
                emitted[step] = builder.emit(rebuilt(step, list(map(emit, step.args))))
        return emitted[step]

    return emit(recipe_of(weight))


def _if_fitting(builder: relax.BlockBuilder, result: Expr, wide: Expr) -> Expr:
    op = relax.op
    fits = builder.emit(op.logical_or(op.isfinite(op.astype(wide, "float16")), op.logical_not(op.isfinite(wide))))
    checked = builder.emit(check_nonzero(fits, _OVERFLOWS), WEIGHT_VARIABLE)
    return builder.emit(op.where(checked, result, relax.const(0, dtype_of(result))))  # a check lives only if it is read
