"""An int8 GEMM's result that is quantized and dequantized on its way to more elementwise work stays in float32.

onnxruntime rounds a matmul's result before its bias and activation. Kept in float32, with the same rounding, all of
that is one epilogue. Where a fallback kernel would follow anyway, as a norm does, the int8 tensor is less to move.
"""

import functools
from collections.abc import Sequence

import tvm
from tvm import relax

from tcsched._compiler.epilogue.chains import chain_after
from tcsched._compiler.epilogue.terms import Activation, Bias, Clip, Multiply, Residual, Scale, Term
from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.graph.exprs import GEMMS, dims_of, dtype_of, is_float, op_name, shape_of
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.views import VIEWS
from tcsched._tvm.aliases import Expr
from tcsched._workloads.epilogue import MAX_ACTIVATIONS, MAX_STEPS

_DEQUANTIZING = Bias(None), Scale(None)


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
        if op_name(binding.value) not in GEMMS or dtype_of(binding.var) != "int32":
            continue
        terms, end = _epilogue(graph, binding.var)
        while (real := _dequantized(graph, end)) is not None:
            later, end = _epilogue(graph, real)
            terms += [*_DEQUANTIZING, *later]
            # A residual's own GEMM would have to give float32. `quantized_residual` is the rewrite for those.
            if any(isinstance(term, Residual | Multiply) for term in later) or not _fits(terms, dtype_of(end)):
                break
            if dtype_of(end) != "int8" and not _is_only_for_attention(graph, end):
                break
            chosen.add(real)
    return chosen


def _epilogue(graph: Graph, var: Expr) -> tuple[list[Term], Expr]:
    """The terms that follow `var`, and their result."""
    links = list(chain_after(graph, var, dims_of(var)[-1], ())) if shape_of(var) else []
    return [link.term for link in links if link.term], links[-1].result if links else var


def _fits(terms: Sequence[Term], out: str) -> bool:
    """For an int8 output, the closing round and clip are one step, which is no activation."""
    steps = terms[:-1] if out == "int8" else terms
    return len(steps) <= MAX_STEPS and sum(isinstance(term, Activation | Clip) for term in steps) <= MAX_ACTIVATIONS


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
    return user if is_exact and graph.scalar(call.args[1]) is not None else None


def _is_only_for_attention(graph: Graph, var: Expr) -> bool:
    def leads_there(user: Expr) -> bool:
        name = op_name(graph.given(user))
        is_passed_on = name in (*VIEWS, "astype") and is_float(dtype_of(user))
        return name == ATTENTION or (is_passed_on and _is_only_for_attention(graph, user))

    return bool(graph.users(var)) and all(map(leads_there, graph.users(var)))
