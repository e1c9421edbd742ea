"""Sharing storage between a function's intermediate tensors."""

import tvm
from tvm import relax

from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.attributes import UPPER_BOUNDS
from tcsched._compiler.graph.exprs import op_name, simplified
from tcsched._cuda.gpus.memory import most_memory_bytes


def plan_memory(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """TVM plans for the greatest size of each bounded axis. If that could fill the GPU, a call takes what it needs."""
    planned = relax.transform.StaticPlanBlockMemory()(mod)
    bounds = {
        name: function.attrs[UPPER_BOUNDS]
        for name, function in mod.functions_items()
        if isinstance(function, relax.Function) and UPPER_BOUNDS in function.attrs
        if _fixed_bytes(planned[name]) > most_memory_bytes(compilation.gpu) // 2
    }
    if not bounds:
        return planned
    unbounded = mod.clone()
    for name in bounds:
        unbounded[name] = mod[name].without_attr(UPPER_BOUNDS)
    planned = relax.transform.StaticPlanBlockMemory()(unbounded)
    for name, own in bounds.items():
        planned[name] = planned[name].with_attr(UPPER_BOUNDS, own)
    return planned


def _fixed_bytes(function: relax.Function) -> int:
    sizes = []

    def look(expr: relax.Expr) -> None:
        if op_name(expr) == "memory.alloc_storage":
            sizes.append(simplified(expr.args[0].values[0]))

    relax.analysis.post_order_visit(function, look)
    # A negative size has overflowed.
    return sum(size if size >= 0 else 2**63 for size in sizes if isinstance(size, int))
