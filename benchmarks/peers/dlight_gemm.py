"""Stock TVM's dlight schedule for a float16 dense. It chooses its own tile."""

import importlib
from typing import Any
from unittest import mock

import tvm
import tvm_ffi
from tvm import te, tirx
from tvm.s_tir import dlight

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.gemm.compute import define, placeholders
from tcsched._kernels.toolchain.codegen import cuda_source, cuda_target
from tcsched._kernels.toolchain.scheduled import device_function
from tcsched._runtime.program import Launch, Pointer, Program
from tcsched._workloads.gemm.matmul import Matmul


def dlight_gemm(dense: Matmul, gpu: Gpu) -> Program:
    # TVMScript inspects the stack for each of dlight's intrinsics. Naming every frame's module would take a minute.
    with mock.patch("inspect.getmodule", lambda *_: None):
        importlib.import_module("tvm.s_tir.tensor_intrin.cuda")
    inputs = placeholders(dense)
    function = te.create_prim_func([*inputs, define(dense, inputs)])
    # dlight uses no tensor cores for sm_90a, so it is given the plain arch.
    with cuda_target(f"sm_{gpu.capability}"):
        scheduled = dlight.ApplyDefaultSchedule(dlight.gpu.Matmul())(tvm.IRModule({"main": function}))["main"]
    kernel = device_function(scheduled, gpu.arch).with_attr("global_symbol", "dlight_kernel")
    extents: dict[str, int] = {}

    def note_extent(scope: Any) -> None:
        if scope.attr_key == "thread_extent":
            extents[scope.node.thread_tag] = int(scope.value)

    def note_shared(allocation: Any) -> None:
        if allocation.buffer.scope() == "shared.dyn":
            extents["shared_bytes"] = int(allocation.buffer.shape[0]) * allocation.buffer.dtype.itemsize

    tvm_ffi.structural_walk(kernel.body, [(tirx.AttrStmt, note_extent), (tirx.AllocBuffer, note_shared)])
    grid, block = (tuple(extents.get(f"{level}.{axis}", 1) for axis in "xyz") for level in ("blockIdx", "threadIdx"))
    args = tuple(Pointer(param.name.partition("_")[0]) for param in kernel.params)
    return Program(
        cuda_source([kernel], gpu.arch), (Launch("dlight_kernel", grid, block, extents["shared_bytes"], args),)
    )
