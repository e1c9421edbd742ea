"""Lowering of functions that were scheduled with `s_tir.Schedule`."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from tcsched._kernels.toolchain.codegen import cuda_target


def flatten(function: Any) -> Any:
    """Dissolve the blocks: each buffer shrinks to what is live at once, and becomes one-dimensional.

    Loops keep their kinds and annotations, so that a template can lower them in its own way.
    """
    passes = (
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        s_tir.transform.StmtSimplify(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
    )
    module = tvm.IRModule({"main": function})
    with tvm.transform.PassContext():
        return tvm.transform.Sequential(passes)(module)["main"]


def device_function(function: Any, arch: str) -> Any:
    """The one kernel that TVM's stock pipeline makes of `function`. Its parameters come in TVM's order."""
    target = cuda_target(arch).with_host("llvm")
    pipeline, _, _ = tirx.get_tir_pipeline("s_tir")
    # Common subexpressions of run-time extents would be worked out on the host, and become parameters.
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        module = pipeline(tirx.transform.BindTarget(target)(tvm.IRModule({"main": function})))
    (kernel,) = (found for found in module.functions.values() if found.attrs["target"].kind.name == "cuda")
    return kernel
