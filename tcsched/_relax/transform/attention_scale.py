"""Moving an attention's scale from its queries and keys to its scores, so that those are read where they lie."""

import functools
import math

import tvm
from tvm import relax

from tcsched._graph.attention import attention_scores
from tcsched._graph.exprs import cast, dtype_of, op_name, rebuilt, same_shape, shape_of
from tcsched._graph.rewrite import Graph, rewrite
from tcsched._graph.views import VIEWS
from tcsched._tvm.aliases import Expr


def scale_scores(mod: tvm.IRModule) -> tvm.IRModule:
    @functools.cache
    def first_matmuls(graph: Graph) -> set[Expr]:
        return {scores.first for scores in attention_scores(graph).values()}

    def rule(graph: Graph, var: Expr, call: Expr) -> Expr | None:
        if op_name(call) != "matmul" or dtype_of(var) not in ("float16", "float32") or var not in first_matmuls(graph):
            return None
        (query, query_scale), (key, key_scale) = (_unscaled(graph, arg) for arg in call.args)
        if query.same_as(call.args[0]) and key.same_as(call.args[1]):
            return None
        scores = relax.op.matmul(query, key, out_dtype="float32") * relax.const(query_scale * key_scale, "float32")
        return cast(graph.emit(scores), dtype_of(var))

    return rewrite(mod, rule)


def _unscaled(graph: Graph, expr: Expr) -> tuple[Expr, float]:
    """A tensor of the same type, and the constant by which `expr` is a multiple of it."""
    call = graph.call(expr, *VIEWS, "astype", "multiply", "divide")
    if call is None or dtype_of(call.args[0]) not in ("float16", "float32"):
        return expr, 1.0
    if op_name(call) not in ("multiply", "divide"):
        source, factor = _unscaled(graph, call.args[0])
        if source.same_as(call.args[0]):
            return expr, 1.0
        widening = graph.call(source, "astype") if op_name(call) == "astype" else None
        if widening is not None and dtype_of(widening.args[0]) == dtype_of(expr) == "float16":
            return widening.args[0], factor
        return graph.emit(rebuilt(call, [source, *call.args[1:]])), factor
    for tensor, other in [call.args, list(call.args)[::-1]][: 2 if op_name(call) == "multiply" else 1]:
        factor = graph.scalar(other) or 0.0
        if factor and math.isfinite(factor) and same_shape(shape_of(tensor), shape_of(expr)):
            return tensor, factor if op_name(call) == "multiply" else 1 / factor
    return expr, 1.0
