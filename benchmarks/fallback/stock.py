"""The same work through TVM's own CUDA pipeline: its fusion, dlight's schedules and its code generator."""

import math
from collections import Counter
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.backend.cuda import pipeline

from benchmarks.fallback.traffic import Traffic, measure
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS
from tcsched._compiler.graph.exprs import op_name
from tcsched._compiler.graph.layers import bindings_of
from tcsched._cuda.gpus import Gpu
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._kernels.toolchain.codegen import cuda_source, cuda_target
from tcsched._kernels.toolchain.scheduled import device_function
from tcsched._tvm.aliases import PrimFunc


def stock_traffic(mod: tvm.IRModule, gpu: Gpu) -> Traffic | None:
    """None if TVM cannot schedule or lower it."""
    target = cuda_target(f"sm_{gpu.capability}")
    *fusing, scheduling = [*pipeline.library_dispatch_passes(target), *pipeline.legalize_passes(target)]
    # A reshape is known only by its unscheduled loops. Here it is a view, as in tcsched, which spares dlight a launch.
    views = [relax.transform.RewriteDataflowReshape(), relax.transform.DeadCodeElimination()]
    try:
        with target:
            mod = tvm.transform.Sequential([*fusing, *views, scheduling])(mod)
        calls = (binding.value for binding in bindings_of(mod["main"]))
        counts = Counter(call.args[0] for call in calls if op_name(call) == "call_tir")
        lowered = {name: _lowered(mod[name], gpu) for name in counts}
    except (*CONVERSION_ERRORS, tvm.s_tir.ScheduleError):
        return None
    traffic = {name: _measured(kernel, arrays, gpu) for name, (kernel, arrays) in lowered.items()}
    return sum((traffic[name] for name in counts.elements()), Traffic())


def _lowered(function: PrimFunc, gpu: Gpu) -> tuple[PrimFunc, list[np.ndarray]]:
    """The kernel, and an array for each parameter. Lowering reorders those, and keeps their names."""
    buffers = list(function.params)
    tvm_ffi.structural_walk(function.body, (tvm.s_tir.SBlock, lambda block: buffers.extend(block.alloc_buffers)))
    renamed = {buffer: tvm.ir.Var(f"buffer{number}", buffer.ty) for number, buffer in enumerate(buffers)}
    function = tvm_ffi.structural_map(function, (tvm.ir.Var, lambda var: renamed.get(var, var)))
    kernel = device_function(function.with_attr("global_symbol", "dlight"), gpu.arch)
    passed = [buffers[int(param.name.removeprefix("buffer").partition("_")[0])].ty for param in kernel.params]
    return kernel, [np.zeros(math.prod(map(int, each.shape)), str(each.dtype)) for each in passed]


def _measured(kernel: PrimFunc, arrays: list[np.ndarray], gpu: Gpu) -> Traffic:
    extents: dict[str, int] = {}

    def note_extent(scope: Any) -> None:
        if scope.attr_key == "thread_extent":
            extents[scope.node.thread_tag] = int(scope.value)

    tvm_ffi.structural_walk(kernel.body, (tirx.AttrStmt, note_extent))
    grid, block = ([extents.get(f"{level}.{axis}", 1) for axis in "xyz"] for level in ("blockIdx", "threadIdx"))
    ptx = compile_cuda(cuda_source([kernel], gpu.arch), gpu.arch).ptx
    return measure(ptx, str(kernel.attrs["global_symbol"]), grid, block, arrays)
