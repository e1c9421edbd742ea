"""Not storing a float32 layer norm that only a float16 or int8 GEMM and a later GEMM's residual read, as in BERT.

The norm's input is in memory anyway. So its launch writes the narrow operand and each row's two statistics, and the
later GEMM's epilogue normalizes the input again, in the step `normalized_residual`.
"""

import functools

import tvm
from tvm import relax

from tcsched._compiler.fallback.ir.reductions import LONGEST_ROW
from tcsched._compiler.graph.exprs import RESHAPES, dtype_of, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._tvm.aliases import Expr

_QUANTIZING = ("multiply", "divide", "round", "add", "clip")


def recompute_norm_residuals(mod: tvm.IRModule) -> tvm.IRModule:
    whole = functools.cache(Graph.as_given)
    addends: dict[Expr, tuple[Expr, Expr, Expr]] = {}  # by the variable of each residual add, which it is the sum of

    def rule(graph: Graph, var: Expr, call: Expr) -> Expr | None:
        if var in addends:
            product, scaled, shift = addends[var]
            return graph.emit(product + scaled) + shift
        if not _is_float32_layer_norm(call) or (found := _residual_add(whole(graph), var)) is None:
            return None
        (x, weight, shift), op = call.args, relax.op
        centred = graph.emit(x - graph.emit(op.mean(x, -1, keepdims=True)))
        variance = graph.emit(op.mean(graph.emit(centred * centred), -1, keepdims=True))
        inverse = graph.emit(op.rsqrt(graph.emit(variance + relax.const(call.attrs.epsilon, "float32"))))
        scaled = graph.emit(graph.emit(centred * inverse) * weight)
        residual_add, product = found
        addends[residual_add] = product, scaled, shift
        return scaled + shift

    return rewrite(mod, rule)


def _is_float32_layer_norm(call: Expr) -> bool:
    if op_name(call) != "nn.layer_norm" or not (call.attrs.scale and call.attrs.center):
        return False
    shape = shape_of(call.args[0])
    if not shape or not isinstance(shape[-1], int) or shape[-1] > LONGEST_ROW:
        return False
    is_over_rows = [int(axis) % len(shape) for axis in call.attrs.axes] == [len(shape) - 1]
    return is_over_rows and all(dtype_of(arg) == "float32" for arg in call.args)


def _residual_add(graph: Graph, norm: Expr) -> tuple[Expr, Expr] | None:
    """The one reader that needs the norm in float32, if it adds it to a GEMM's result; and that result."""
    wide = [user for user in graph.users(norm) if not _is_narrowing(graph, user)]
    add: Expr = graph.given(wide[0]) if isinstance(norm, relax.DataflowVar) and len(wide) == 1 else None
    if op_name(add) != "add":
        return None
    other = add.args[add.args[0].same_as(norm)]
    fits = same_shape(shape_of(other), shape_of(norm)) and (
        _is_of_half_matmul(graph, other) or _is_of_int8_matmul(graph, other)
    )
    return (wide[0], other) if fits else None


def _is_narrowing(graph: Graph, var: Expr) -> bool:
    name = op_name(graph.given(var))
    if name in RESHAPES and isinstance(var, relax.DataflowVar):
        return all(_is_narrowing(graph, user) for user in graph.users(var))
    if name in _QUANTIZING and (user := graph.sole_user(var)) is not None:
        has_constants = sum(graph.weight(arg) is None for arg in graph.arguments(graph.given(var))) == 1
        return has_constants and _is_narrowing(graph, user) and dtype_of(user) != "float16"
    return name == "astype" and dtype_of(var) in ("float16", "int8")


def _is_of_half_matmul(graph: Graph, expr: Expr) -> bool:
    """Whether it is one's result, perhaps with a bias."""
    expr = graph.before(expr, *RESHAPES)
    terms = add.args if (add := graph.call(expr, "add")) is not None else [expr]
    operands = (graph.operand(graph.before(term, *RESHAPES), "matmul") for term in terms)
    return any(operand is not None and dtype_of(operand) == "float16" for operand in operands)


def _is_of_int8_matmul(graph: Graph, expr: Expr) -> bool:
    """Whether it is one's result, with constant biases and scales."""
    while (call := graph.call(expr, "add", "multiply", "astype", *RESHAPES)) is not None:
        tensors = [arg for arg in call.args if dtype_of(arg) and graph.weight(arg) is None]
        if len(tensors) != 1:
            return False
        (expr,) = tensors
    return (operand := graph.operand(expr, "matmul")) is not None and dtype_of(operand) == "int8"
