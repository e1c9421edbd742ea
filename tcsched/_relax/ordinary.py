"""The ordinary path: TVM's own definitions and schedules, for every operator that gets none of our kernels."""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.cuda import pipeline as stock
from tvm.s_tir import ScheduleError, dlight

from tcsched._relax.graph import (
    CONVOLUTIONS,
    PRODUCTS,
    Expr,
    Graph,
    cast,
    dtype_of,
    is_float,
    op_name,
    rebuilt,
    rewrite,
)
from tcsched._relax.layout import in_layout, spatial_letters
from tcsched._relax.scans import lower_scans

_NARROW_FLOATS = ("float16", "bfloat16")
_POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3))
_SUMMING = ("sum", "mean", "variance", "std", "nn.softmax", "nn.log_softmax", "nn.rms_norm", *_POOLS)
# CUDA lacks several of these in float16, and the rest are rough there. The casts around them fuse away.
_FUNCTIONS = frozenset(
    """acos acosh asin asinh atan atan2 atanh cos cosh erf exp floor_divide floor_mod log log_add_exp mod nn.gelu
    nn.gelu_tanh nn.selu nn.silu nn.softplus power round rsqrt sigmoid sin sinh tan tanh trunc""".split()  # noqa: SIM905
)
_RULES = (dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction, dlight.gpu.GeneralReduction, dlight.gpu.Fallback)
# dlight is told of a GPU that has no tensor cores. Its rule for them sums in float16, and takes 16 s to import.
_PLAIN_GPU = {"kind": "cuda", "arch": "sm_60", "max_shared_memory_per_block": 48 * 1024, "max_threads_per_block": 1024}


def keep_precision(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM sums in the output's dtype, and casts a product's operands to it. Sum in float32 at least instead."""
    return rewrite(rewrite(mod, _in_a_layout_that_tvm_has), _widened)


def _in_a_layout_that_tvm_has(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    name = op_name(call)
    if name not in CONVOLUTIONS or (spatial := spatial_letters(call)) is None:
        return None
    attrs = call.attrs
    wanted = (
        (f"NC{spatial}", f"IO{spatial}") if name.endswith("transpose") else (attrs.data_layout, attrs.kernel_layout)
    )
    fits = (attrs.data_layout, attrs.kernel_layout) == wanted and attrs.out_layout == attrs.data_layout
    return None if fits else in_layout(graph, call, *wanted)


def _widened(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    name, dtype = op_name(call), dtype_of(var)
    if name in PRODUCTS and is_float(dtype):
        wide = "float64" if "float64" in (dtype, *map(dtype_of, call.args)) else "float32"
        return None if dtype == wide else relax.op.astype(rebuilt(call, call.args, out_dtype=wide), dtype)
    if dtype not in _NARROW_FLOATS:
        return None
    if isinstance(call, relax.TupleGetItem) and (norm := graph.call(call.tuple_value, "nn.batch_norm")) is not None:
        return relax.op.astype(rebuilt(norm, [cast(arg, "float32") for arg in norm.args])[call.index], dtype)
    if name == "einsum" and isinstance(operands := graph.value(call.args[0]), relax.Tuple):
        args = [relax.Tuple([cast(operand, "float32") for operand in operands.fields])]
    elif name in _SUMMING or name in _FUNCTIONS:
        args = [cast(arg, "float32") for arg in call.args]
    else:
        return None
    return relax.op.astype(rebuilt(call, args), dtype)


def lower(mod: tvm.IRModule, target: Any) -> tvm.IRModule:
    """TVM's CUDA pipeline, with our way of applying its schedules."""
    with target:
        fusing = stock.library_dispatch_passes(target) + stock.legalize_passes(target)[:-1]
        mod = tvm.transform.Sequential(fusing)(lower_scans(mod))
        # A reshape is known by its unscheduled loops.
        mod = relax.transform.DeadCodeElimination()(relax.transform.RewriteDataflowReshape()(mod))
        for name, function in mod.functions_items():
            if isinstance(function, tvm.tirx.PrimFunc):
                mod[name] = _scheduled(name.name_hint, _with_safe_names(function))
        return tvm.transform.Sequential(stock.dataflow_lower_passes(target) + stock.finalize_passes(target))(mod)


def _with_safe_names(function: Any) -> Any:
    """Tensors and axes are named after the model's, and TVM would write those names into CUDA as they are."""
    renamed: dict[Any, Any] = {}

    def rename(var: Any) -> Any:
        # The prefix keeps a name clear of CUDA's keywords and macros.
        return renamed.setdefault(var, tvm.ir.Var("v_" + "_".join(re.findall("[A-Za-z0-9]+", var.name))[:40], var.ty))

    return tvm_ffi.structural_map(function, (tvm.ir.Var, rename))


def _scheduled(name: str, function: Any) -> Any:
    if function.attrs.get("tirx.is_scheduled") or function.attrs.get("tirx.is_host_func"):
        return function
    with tvm.target.Target(_PLAIN_GPU) as target:
        for rule in _RULES:
            try:
                schedule = rule().apply(function, target, False)
            # A rule that does not fit a function says so by None, or by failing in one of these ways.
            except (ScheduleError, RuntimeError, ValueError, IndexError, AssertionError):
                continue
            if schedule is not None:
                return schedule.mod["main"].with_attr("tirx.is_scheduled", True)
    return function
