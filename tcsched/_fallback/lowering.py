"""The ordinary path: TVM's own definitions and schedules, for every operator that gets none of our kernels."""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.cuda import pipeline as stock
from tvm.s_tir import ScheduleError, dlight

from tcsched._fallback.scans import lower_scans

_RULES = (dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction, dlight.gpu.GeneralReduction, dlight.gpu.Fallback)
# dlight is told of a GPU that has no tensor cores. Its rule for them sums in float16, and takes 16 s to import.
_PLAIN_GPU = {"kind": "cuda", "arch": "sm_60", "max_shared_memory_per_block": 48 * 1024, "max_threads_per_block": 1024}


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
