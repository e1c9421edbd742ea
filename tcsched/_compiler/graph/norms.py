"""Reading a norm over the last axis, as an operator or as models write it out, with each place where it rounds."""

from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from tcsched._compiler.graph.deferred import DeferredArray
from tcsched._compiler.graph.exprs import (
    RESHAPES,
    as_constant,
    dims_of,
    dtype_of,
    is_one,
    op_name,
    same_shape,
    shape_of,
)
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr
from tcsched._workloads.gemm.norm import LAYER, RMS, Norm

_FLOATS = ("float16", "float32")


@dataclass(frozen=True, eq=False)
class NormMatch:
    norm: Norm
    x: Expr
    tensors: tuple[Expr, ...]  # the weight, and a layer norm's bias
    variables: tuple[Expr, ...]  # that it covers, from the first whose shape is that of `x`


def read_norm(graph: Graph, operand: Expr) -> NormMatch | None:
    """The norm of which the float16 `operand` is the result, but for casts and reshapes that keep its rows."""
    if dtype_of(operand) != "float16" or not (shape := shape_of(operand)) or not isinstance(shape[-1], int):
        return None
    result, after = _before_casts(graph, operand)
    found = _unweighted(graph, result) or _weighted(graph, result) or _operator(graph, result)
    return found and replace(found, variables=(*found.variables, *after))


def _before_casts(graph: Graph, expr: Expr) -> tuple[Expr, list[Expr]]:
    """The tensor that only casts between floats and reshapes of whole rows lead from, and the results of those."""
    passed = []
    while (source := graph.operand(expr, "astype", *RESHAPES)) is not None:
        if dtype_of(source) not in _FLOATS or not same_shape((shape_of(source) or ())[-1:], dims_of(expr)[-1:]):
            break
        passed.append(expr)
        expr = source
    return expr, passed


def _operator(graph: Graph, var: Expr) -> NormMatch | None:
    call = graph.call(var, "nn.rms_norm", "nn.layer_norm")
    if call is None or not _is_last_axis(call.attrs.axes, var) or not _is_epsilon(call.attrs.epsilon):
        return None
    kind = RMS if op_name(call) == "nn.rms_norm" else LAYER
    if kind == LAYER and not (call.attrs.scale and call.attrs.center):
        return None
    tensors = call.args[1 : 3 if kind == LAYER else 2]
    return _match(graph, Norm(kind, float(call.attrs.epsilon)), call.args[0], tensors, [var])


def _weighted(graph: Graph, var: Expr) -> NormMatch | None:
    """A norm without a weight, which is perhaps rounded to float16, times a weight."""
    for scaled, weight in _both_ways(graph, var, "multiply"):
        inner, casts = _before_casts(graph, scaled)
        if not same_shape(shape_of(scaled), shape_of(var)) or (found := _unweighted(graph, inner)) is None:
            continue
        norm = replace(found.norm, rounded=any(dtype_of(each) == "float16" for each in casts))
        for addend, one in _both_ways(graph, weight, "add") if dtype_of(weight) == "float32" else ():
            if graph.scalar(one) == 1 and same_shape(shape_of(addend), shape_of(weight)):
                norm, weight = replace(norm, offset=True), addend
                break
        return _match(graph, norm, found.x, [weight], [*found.variables, *casts, var])
    return None


def _unweighted(graph: Graph, var: Expr) -> NormMatch | None:
    """x × rsqrt(mean(x²) + epsilon), or x over the root, in float32."""
    if dtype_of(var) != "float32":
        return None
    quotient = graph.call(var, "divide")
    candidates = [(x, _under_inverse_root(graph, factor)) for x, factor in _both_ways(graph, var, "multiply")]
    if quotient is not None:
        candidates.append((quotient.args[0], graph.operand(quotient.args[1], "sqrt")))
    for x, radicand in candidates:
        for mean, addend in _both_ways(graph, radicand, "add") if same_shape(shape_of(x), shape_of(var)) else ():
            epsilon, squared = graph.scalar(addend), _squared(graph, _averaged(graph, mean))
            if epsilon is None or not _is_epsilon(epsilon) or not same_shape(shape_of(radicand), shape_of(mean)):
                continue
            if squared is not None and _unwidened(graph, squared).same_as(_unwidened(graph, x)):
                ones = as_constant(np.ones(dims_of(var)[-1], np.float16))
                return _match(graph, Norm(RMS, epsilon), x, [ones], [var])
    return None


def _under_inverse_root(graph: Graph, expr: Expr) -> Expr | None:
    if (call := graph.call(expr, "rsqrt", "power", "divide")) is None:
        return None
    if op_name(call) == "divide":
        radicand = graph.operand(call.args[1], "sqrt") if graph.scalar(call.args[0]) == 1 else None
    else:
        radicand = call.args[0] if op_name(call) == "rsqrt" or graph.scalar(call.args[1]) == -0.5 else None
    return radicand if radicand is not None and same_shape(shape_of(radicand), shape_of(call)) else None


def _averaged(graph: Graph, expr: Expr) -> Expr | None:
    """The tensor of which `expr` is the mean over the last axis."""
    reduction, quotient = graph.call(expr, "mean"), graph.call(expr, "divide")
    if quotient is not None and (total := graph.call(quotient.args[0], "sum")) is not None:
        length = (shape_of(total.args[0]) or (None,))[-1]
        is_mean = isinstance(length, int) and graph.scalar(quotient.args[1]) == length
        reduction = total if is_mean and same_shape(shape_of(total), shape_of(quotient)) else None
    if reduction is None or not reduction.attrs.keepdims or not _is_last_axis(reduction.attrs.axis, reduction):
        return None
    return reduction.args[0]


def _squared(graph: Graph, expr: Expr | None) -> Expr | None:
    """The tensor of which `expr` is the square."""
    call = graph.call(expr, "multiply", "square", "power")
    if call is None or not same_shape(shape_of(call.args[0]), shape_of(call)):
        return None
    is_square = graph.scalar(call.args[1]) == 2 if op_name(call) == "power" else call.args[-1].same_as(call.args[0])
    return call.args[0] if is_square else None


def _match(graph: Graph, norm: Norm, x: Expr, tensors: list[Expr], variables: list[Expr]) -> NormMatch | None:
    x, length = _unwidened(graph, x), dims_of(variables[-1])[-1:]
    for shape in map(shape_of, tensors):
        if not shape or not same_shape(shape[-1:], length) or not all(map(is_one, shape[:-1])):
            return None
    narrowed = [_narrowed(graph, tensor) for tensor in tensors]
    tensors = narrowed if all(dtype_of(tensor) == "float16" for tensor in narrowed) else list(tensors)
    dtypes = {dtype_of(tensor) for tensor in tensors}
    if len(dtypes) > 1 or not {dtype_of(x), *dtypes} <= set(_FLOATS) or shape_of(x) is None:
        return None
    norm = replace(norm, float32_x=dtype_of(x) == "float32", float32_weight="float32" in dtypes)
    return NormMatch(norm, x, tuple(tensors), tuple(variables))


def _narrowed(graph: Graph, tensor: Expr) -> Expr:
    """In float16, if that holds its values."""
    array = graph.weight(tensor) if dtype_of(tensor) == "float32" else None
    if isinstance(array, DeferredArray):
        return as_constant(array, "float16") if array.is_exactly("float16") else tensor
    if array is not None:
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float16)
        return as_constant(narrow) if np.array_equal(narrow, array) else tensor
    return _unwidened(graph, tensor)


def _unwidened(graph: Graph, expr: Expr) -> Expr:
    while (source := graph.operand(expr, "astype")) is not None and dtype_of(source) in ("float16", dtype_of(expr)):
        expr = source
    return expr


def _both_ways(graph: Graph, expr: Expr | None, operator: str) -> list[tuple[Expr, Expr]]:
    """The operands of a call to this commutative operator, in each order."""
    call: relax.Call | None = graph.call(expr, operator)
    return [] if call is None else [(call.args[0], call.args[1]), (call.args[1], call.args[0])]


def _is_last_axis(axes: list[int] | None, tensor: Expr) -> bool:
    return [int(axis) for axis in axes or ()] in ([-1], [tensor.ty.ndim - 1])


def _is_epsilon(value: float) -> bool:
    return 0 <= float(value) <= float(np.finfo(np.float32).max)
