"""With `--cast float16`, a float32 embedding table is stored in 16 bits if that changes none of its values.

That is so for a model that was trained or saved in half precision. A tied output layer then shares a float16 table.
"""

import functools

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.blocks import parts_of
from tcsched._compiler.graph.exprs import array_in, as_constant, dtype_of, is_large, op_name, rebuilt
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._tvm.aliases import Expr


def halve_exact_tables(mod: tvm.IRModule) -> tvm.IRModule:
    halves = functools.cache(lambda graph: _halved_tables(graph.as_given()))

    def rule(graph: Graph, _: Expr, call: Expr) -> Expr | None:
        half = halves(graph).get(graph.value(call.args[0])) if op_name(call) == "take" else None
        return None if half is None else relax.op.astype(graph.emit(rebuilt(call, [half, call.args[1]])), "float32")

    return rewrite(mod, rule)


def _halved_tables(graph: Graph) -> dict[Expr, Expr]:
    """Of those that are only gathered from. Any other would have to be stored twice."""
    is_table: dict[Expr, bool] = {}
    for binding in graph.bindings:
        for value in map(graph.value, graph.arguments(binding.value)):
            if is_large(value) and dtype_of(value) == "float32":
                is_table[value] = is_table.get(value, True) and op_name(binding.value) == "take"
    dtypes = {table: _exact_half(array_in(table)) for table in is_table if is_table[table]}
    return {table: as_constant(array_in(table), dtype) for table, dtype in dtypes.items() if dtype}


def _exact_half(array: np.ndarray) -> str | None:
    with np.errstate(over="ignore"):
        fitting = (
            dtype
            for dtype in ("float16", "bfloat16")
            if all((part.astype(dtype) == part).all() for part in parts_of(array))
        )
        return next(fitting, None)
