"""Moving the scale of an attention's queries and keys out of the way, so that those are read where they lie.

The scale of float16 values goes to the scores, which are float32. That of float32 values must not: `--cast float16` or
the model may narrow them, and only the scaled values need fit. It goes the other way, ahead of the views, where it
joins the epilogue of the projection.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.epilogue.terms import is_normal
from tcsched._compiler.graph.attention import ATTENTION, AttentionCall, Step
from tcsched._compiler.graph.exprs import (
    RESHAPES,
    as_constant,
    dims_of,
    dtype_of,
    op_name,
    rebuilt,
    same_shape,
    shape_of,
)
from tcsched._compiler.graph.layouts import transposed_from
from tcsched._compiler.graph.products import Product
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.views import VIEWS, static_slices
from tcsched._tvm.aliases import Expr


@dataclass(frozen=True, eq=False)
class _Factor:
    """One number, or one for each index along an axis."""

    values: np.ndarray
    axis: int | None = None

    def applied_to(self, tensor: Expr) -> Expr:
        ones = [] if self.axis is None else [1] * (tensor.ty.ndim - 1 - self.axis)
        return tensor * as_constant(self.values.reshape([*self.values.shape, *ones]), "float32")


def scale_scores(mod: tvm.IRModule) -> tvm.IRModule:
    return _scale_before_views(rewrite(mod, _scale_after_matmul))


def _scale_after_matmul(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    if op_name(call) != ATTENTION:
        return None
    attention = AttentionCall.of(call)
    first, *later = attention.steps
    if (dtype := first.operands[0]) not in ("float16", "float32"):
        return None
    (query, query_scale), (key, key_scale) = (_unscaled(graph, arg) for arg in call.args[:2])
    if (query.same_as(call.args[0]) and key.same_as(call.args[1])) or not is_normal(np.array(query_scale * key_scale)):
        return None
    scale = relax.const(query_scale * key_scale, "float32")
    steps = [first._replace(operands=("float32",)), Step("multiply", (scale,), 0, first.variable)]
    steps += [] if dtype == "float32" else [Step("astype", (dtype,), 0, first.variable)]
    return replace(attention, query=query, transposed_key=key, steps=(*steps, *later)).as_call()


def _is_widening(call: Expr) -> bool:
    return op_name(call) == "astype" and (dtype_of(call.args[0]), dtype_of(call)) == ("float16", "float32")


def _unscaled(graph: Graph, expr: Expr) -> tuple[Expr, float]:
    """A tensor of the same type that holds float16 values, and the constant by which `expr` is a multiple of it."""
    call = graph.value(expr)
    if op_name(call) in VIEWS or _is_widening(call):
        source, factor = _unscaled(graph, call.args[0])
        if not source.same_as(call.args[0]):
            return graph.emit(rebuilt(call, [source, *call.args[1:]])), factor
    elif (scaled := _as_scaling(graph, expr)) is not None:
        source = graph.before(scaled[0], *VIEWS)
        if dtype_of(source) == "float16" or _is_widening(graph.value(source)):
            return scaled
    return expr, 1.0


def _as_scaling(graph: Graph, expr: Expr) -> tuple[Expr, float] | None:
    """The tensor and the number, if `expr` is their product."""
    if (call := graph.call(expr, "multiply", "divide")) is None:
        return None
    for tensor, other in [call.args, list(call.args)[::-1]][: 2 if op_name(call) == "multiply" else 1]:
        factor = graph.scalar(other) or 0.0
        if factor and math.isfinite(factor) and same_shape(shape_of(tensor), shape_of(expr)):
            return tensor, factor if op_name(call) == "multiply" else 1 / factor
    return None


def _scale_before_views(mod: tvm.IRModule) -> tvm.IRModule:
    plans = functools.cache(lambda graph: _moved_scales(graph.as_given()))

    def rule(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        unscaled, factors = plans(graph)
        if var not in factors:
            return unscaled.get(var)
        if var in unscaled:
            return None
        # The view's source has other readers. A scaled copy of it is still no larger than a broadcast of it.
        if op_name(value) in VIEWS and op_name(value) != "strided_slice":
            moved = _through_view(graph, value, factors[var])
            if moved is not None:
                return rebuilt(value, [graph.emit(moved.applied_to(value.args[0])), *value.args[1:]])
        return factors[var].applied_to(graph.emit(value))

    return rewrite(mod, rule)


def _moved_scales(graph: Graph) -> tuple[dict[Expr, Expr], dict[Expr, _Factor]]:
    """The tensor of each product that may be dropped, and the variables that are then to be scaled."""
    unscaled, factors = {}, {}
    attentions = [binding.value for binding in graph.bindings if op_name(binding.value) == ATTENTION]
    for var in (graph.before(arg, *VIEWS) for call in attentions for arg in call.args[:2]):
        scaled = _as_scaling(graph, var) if dtype_of(var) == "float32" and graph.given(var) is not None else None
        if scaled is not None and is_normal(np.array(scaled[1])) and graph.call(scaled[0], *VIEWS) is not None:
            unscaled[var], factors[var] = scaled[0], _Factor(np.array(scaled[1]))
    for var in (binding.var for binding in reversed(graph.bindings)):
        users = graph.users(var)
        is_free = isinstance(var, relax.DataflowVar) and graph.given(var) is not None and var not in unscaled
        if not is_free or dtype_of(var) != "float32" or not any(user in factors for user in users):
            continue
        if len(users) > 1:
            moved = _through_slices(graph, users, factors)
        elif users[0] in unscaled:
            moved = factors[users[0]] if unscaled[users[0]].same_as(var) else None
        else:
            moved = _through_view(graph, graph.given(users[0]), factors[users[0]])
        if moved is not None:
            for user in users:
                factors.pop(user, None)
            factors[var] = moved
    return unscaled, factors


def _through_view(graph: Graph, call: Expr, factor: _Factor) -> _Factor | None:
    """The factor of the call's operand that has the effect of this one on its result."""
    if op_name(call) not in VIEWS or shape_of(call) is None or shape_of(call.args[0]) is None:
        return None
    if factor.axis is None:
        return factor
    if origin := transposed_from(graph, call):
        return _Factor(factor.values, origin[1][factor.axis])
    stride, count = Product.of(*dims_of(call)[factor.axis + 1 :]), len(factor.values)
    source = dims_of(call.args[0]) if op_name(call) in RESHAPES else []
    for axis, extent in enumerate(source):
        run = stride.divided_by(Product.of(*source[axis + 1 :]))
        if run and run.static and isinstance(extent, int) and extent % (run.static * count) == 0:
            return _Factor(factor.values[np.arange(extent) // run.static % count], axis)
    return None


def _through_slices(graph: Graph, users: Sequence[Expr], factors: Mapping[Expr, _Factor]) -> _Factor | None:
    """One factor for a tensor that is read only in disjoint slices of one axis, as a packed projection is."""
    calls: list[Expr] = list(map(graph.given, users))
    if any(op_name(call) != "strided_slice" or shape_of(call.args[0]) is None for call in calls):
        return None
    slices = [static_slices(call) or {} for call in calls]
    axes = {tuple(each) for each in slices}
    if len(axes) > 1 or len(slices[0]) != 1 or any(factors[user].axis is not None for user in users if user in factors):
        return None
    (axis,) = slices[0]
    indices = [index for each in slices for index in each[axis]]
    if len(set(indices)) < len(indices):
        return None
    values = np.ones(dims_of(calls[0].args[0])[axis])
    for user, each in zip(users, slices, strict=True):
        values[list(each[axis])] = factors[user].values if user in factors else 1
    return _Factor(values, axis)
