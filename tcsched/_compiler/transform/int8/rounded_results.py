"""An int8 GEMM's result that is quantized and dequantized on its way to more elementwise work stays in float32.

onnxruntime rounds a matmul's result before its bias and activation. Kept in float32, with the same rounding, all of
that is one epilogue. Where a fallback kernel would follow anyway, as a norm does, the int8 tensor is less to move.
"""

import functools

import tvm
from tvm import relax

from tcsched._compiler.epilogue.chains import chain_after
from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.graph.exprs import GEMMS, dims_of, dtype_of, is_float, op_name, shape_of
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.views import VIEWS
from tcsched._tvm.aliases import Expr

_MOST_ROUNDINGS = 2  # each takes five of an epilogue's steps


def keep_rounded_results_in_float(mod: tvm.IRModule) -> tvm.IRModule:
    chosen = functools.cache(lambda graph: _dequantized_in_epilogues(graph.as_given()))

    def rule(graph: Graph, var: Expr, call: Expr) -> Expr | None:
        if var not in chosen(graph):
            return None
        whole, (scale, zero_point) = graph.operand(call.args[0], "astype"), map(graph.scalar, call.args[1:])
        centred = whole + relax.const(-zero_point, "float32") if zero_point else whole
        return centred * relax.const(scale, "float32")

    return rewrite(mod, rule)


def _dequantized_in_epilogues(graph: Graph) -> set[Expr]:
    chosen = set()
    for binding in graph.bindings:
        if op_name(binding.value) not in GEMMS or dtype_of(binding.var) != "int32" or not shape_of(binding.var):
            continue
        end = _end_of_epilogue(graph, binding.var)
        for _ in range(_MOST_ROUNDINGS):
            if (real := _dequantized(graph, end)) is None:
                break
            end = _end_of_epilogue(graph, real)
            if dtype_of(end) != "int8" and not _is_only_for_attention(graph, end):
                break
            chosen.add(real)
    return chosen


def _end_of_epilogue(graph: Graph, var: Expr) -> Expr:
    return [var, *(link.result for link in chain_after(graph, var, dims_of(var)[-1], ()))][-1]


def _dequantized(graph: Graph, data: Expr) -> Expr | None:
    """The only user of `data`, if it dequantizes it, and `data` is a cast of whole float32 numbers that int8 holds."""
    user, clip = graph.sole_user(data), graph.call(graph.operand(data, "astype"), "clip")
    call = None if user is None else graph.call(user, "dequantize")
    if (
        call is None
        or clip is None
        or (dtype_of(clip), dtype_of(data), dtype_of(user)) != ("float32", "int8", "float32")
    ):
        return None
    shift = graph.call(clip.args[0], "add")
    wholes = [*clip.args[1:], call.args[2], *(() if shift is None else shift.args[1:])]
    is_rounded = graph.call((clip if shift is None else shift).args[0], "round") is not None
    is_exact = is_rounded and all(graph.scalar(each) in range(-128, 128) for each in wholes)
    return user if is_exact and shape_of(user) and graph.scalar(call.args[1]) is not None else None


def _is_only_for_attention(graph: Graph, var: Expr) -> bool:
    def leads_there(user: Expr) -> bool:
        name = op_name(graph.given(user))
        is_passed_on = name in (*VIEWS, "astype") and is_float(dtype_of(user))
        return name == ATTENTION or (is_passed_on and _is_only_for_attention(graph, user))

    return bool(graph.users(var)) and all(map(leads_there, graph.users(var)))
