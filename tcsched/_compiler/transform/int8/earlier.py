"""Quantizing before a max pool or a concat, so that the GEMM that comes before those writes int8 and not float32."""

from tvm import relax

from tcsched._compiler.graph.exprs import dtype_of, op_name, rebuilt, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.int8.padding import follows_gemm
from tcsched._compiler.transform.int8.round_trips import steps_before
from tcsched._compiler.transform.int8.signed import MAX_POOLS, may_hold_only_padding
from tcsched._tvm.aliases import Expr


def quantize_earlier(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    if op_name(call) != "quantize" or dtype_of(var) != "int8" or any(shape_of(arg) != () for arg in call.args[1:]):
        return None
    source, steps = steps_before(graph, call.args[0])
    if not (graph.scalar(call.args[1]) or 0) > 0 or any(graph.sole_user(each) is None for each in (source, *steps)):
        return None

    def quantized(part: Expr) -> Expr:
        for step in (*map(graph.value, steps), call):
            part = graph.emit(rebuilt(step, [part, *step.args[1:]]))
        return part

    if (pool := graph.call(source, *MAX_POOLS)) is not None and not may_hold_only_padding(pool):
        return rebuilt(pool, [quantized(pool.args[0])]) if _ends_an_epilogue(graph, pool.args[0]) else None
    if (concat := graph.call(source, "concat")) is not None:
        parts = getattr(graph.value(concat.args[0]), "fields", ())
        if any(_ends_an_epilogue(graph, part) for part in parts):
            return rebuilt(concat, [relax.Tuple(list(map(quantized, parts)))])
    return None


def _ends_an_epilogue(graph: Graph, real: Expr) -> bool:
    return graph.sole_user(real) is not None and graph.call(real, "dequantize") is None and follows_gemm(graph, real)
