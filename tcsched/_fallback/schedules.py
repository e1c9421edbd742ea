"""dlight's schedules, for every operator that gets none of our kernels."""

import re

import tvm
import tvm_ffi
from tvm.s_tir import ScheduleError, dlight

from tcsched._tvm.aliases import PrimFunc

_RULES = (dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction, dlight.gpu.GeneralReduction, dlight.gpu.Fallback)
# dlight is told of a GPU that has no tensor cores. Its rule for them accumulates in float16, and takes 16 s to import.
_PLAIN_GPU = {"kind": "cuda", "arch": "sm_60", "max_shared_memory_per_block": 48 * 1024, "max_threads_per_block": 1024}


def schedule_functions(mod: tvm.IRModule) -> tvm.IRModule:
    for name, function in mod.functions_items():
        if isinstance(function, tvm.tirx.PrimFunc):
            mod[name] = _scheduled(_with_safe_names(function))
    return mod


def _with_safe_names(function: PrimFunc) -> PrimFunc:
    """Tensors and axes are named after the model's, and TVM would write those names into CUDA as they are."""
    renamed: dict[tvm.ir.Var, tvm.ir.Var] = {}

    def rename(var: tvm.ir.Var) -> tvm.ir.Var:
        # The prefix keeps a name clear of CUDA's keywords and macros.
        return renamed.setdefault(var, tvm.ir.Var("v_" + "_".join(re.findall("[A-Za-z0-9]+", var.name))[:40], var.ty))

    return tvm_ffi.structural_map(function, (tvm.ir.Var, rename))


def _scheduled(function: PrimFunc) -> PrimFunc:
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
