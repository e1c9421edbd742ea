"""Recognising a layer norm that was exported as nine operators. As one, it is one launch, accumulated in float32."""

import numpy as np
from tvm import relax

from tcsched._compiler.graph.exprs import as_constant, dtype_of, is_one, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr


def recognise_layer_norms(graph: Graph, var: Expr, value: Expr) -> Expr | None:
    """(x − mean) / sqrt(variance + epsilon) × gamma + beta, over the last axis."""
    shape = shape_of(var)
    if op_name(value) != "add" or dtype_of(var) not in ("float16", "float32") or not shape:
        return None
    scaled, beta = _constant_last(graph, value, "add")
    normalised, gamma = _constant_last(graph, scaled, "multiply")
    if (division := graph.call(normalised, "divide")) is None:
        return None
    variance, epsilon = _constant_last(graph, graph.operand(division.args[1], "sqrt"), "add")
    x = _centred_from(graph, division.args[0])
    if x is None or not isinstance(epsilon, np.ndarray) or epsilon.size != 1 or epsilon.ndim > x.ty.ndim:
        return None
    if not _is_square_of(graph, _averaged(graph, variance), division.args[0]):
        return None
    width = (shape_of(x) or (None,))[-1]
    if not same_shape(shape_of(x), shape) or not isinstance(width, int):
        return None
    if any(array.size != width or not all(map(is_one, array.shape[:-1])) for array in (gamma, beta)):
        return None
    gamma, beta = (as_constant(array.reshape(-1)) for array in (gamma, beta))
    return relax.op.nn.layer_norm(x, gamma, beta, axes=-1, epsilon=float(epsilon.item()))


def _constant_last(graph: Graph, expr: Expr | None, name: str) -> tuple[Expr, Expr]:
    """The other operand and the constant, as an array, of a call to `name`; or two Nones."""
    call = graph.call(expr, name)
    for other, operand in () if call is None else (call.args, reversed(list(call.args))):
        if (array := graph.weight(operand)) is not None:
            return other, array
    return None, None


def _averaged(graph: Graph, expr: Expr) -> Expr | None:
    """The tensor of which `expr` is the mean over the last axis."""
    mean = graph.call(expr, "mean")
    if mean is None or not mean.attrs.keepdims or list(mean.attrs.axis or ()) not in ([-1], [mean.ty.ndim - 1]):
        return None
    return mean.args[0]


def _centred_from(graph: Graph, expr: Expr) -> Expr | None:
    if (difference := graph.call(expr, "subtract")) is None:
        return None
    x = _averaged(graph, difference.args[1])
    return x if x is not None and x.same_as(difference.args[0]) else None


def _is_square_of(graph: Graph, expr: Expr, base: Expr) -> bool:
    call = graph.call(expr, "multiply", "square", "power")
    if call is None or not call.args[0].same_as(base):
        return False
    return graph.scalar(call.args[1]) == 2 if op_name(call) == "power" else call.args[-1].same_as(base)
