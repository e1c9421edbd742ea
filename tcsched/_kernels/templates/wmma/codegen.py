"""From a problem and a config to a lowered function, and to a kernel."""

import tvm
from tvm import tirx

from tcsched._base.sizes import symbol
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.tirx.builder import wait_statement
from tcsched._kernels.templates.wmma.definition import Definition
from tcsched._kernels.templates.wmma.pipeline import lower_pipeline
from tcsched._kernels.templates.wmma.schedule import schedule
from tcsched._kernels.templates.wmma.tiling import Tiling
from tcsched._kernels.toolchain.dependent_launch import has_dependent_launch
from tcsched._kernels.toolchain.scheduled import device_function, flatten
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch, Pointer, Scalar
from tcsched._tvm.aliases import PrimFunc


def gemm_kernel(problem: Problem, gpu: Gpu, config: Config, name: str) -> tuple[PrimFunc, Launch]:
    tiling = Tiling(problem, gpu, config)
    kernel = device_function(lowered(tiling), gpu.arch).with_attr("global_symbol", name)
    if has_dependent_launch(gpu):  # NVRTC would read through a `__restrict__` pointer by ld.global.nc
        kernel = kernel.with_body(tirx.SeqStmt([wait_statement(), kernel.body])).with_attr("tirx.noalias", False)
    args = tuple(
        Scalar(symbol(param.name)) if param.name in tiling.extents else Pointer(param.name.partition("_flat")[0])
        for param in kernel.params
    )
    tiles = [*tiling.grid, (config["split_k"], 1)]
    return kernel, Launch.over_tiles(name, tiles, (WARP, tiling.warps, 1), tiling.shared_bytes, args)


def lowered(tiling: Tiling) -> PrimFunc:
    """A function of the run-time extents, and then of each of `tiling.accesses` as one flat array."""
    flat = flatten(schedule(Definition(tiling).function, tiling).mod["main"])
    function = flat.with_body(lower_pipeline(flat.body, tiling)).with_attr("global_symbol", "main")
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": function}))["main"]
