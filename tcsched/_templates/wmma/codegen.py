"""From a problem and a config to a lowered function, and to a program."""

import tvm
from tvm import tirx

from tcsched._gpus import WARP, Gpu
from tcsched._runtime.kernel import Config, Extent, Launch, Pointer
from tcsched._templates.base import Program
from tcsched._templates.gemm.grid import output_tiles
from tcsched._templates.gemm.problem import Problem
from tcsched._templates.tirx.output import assemble
from tcsched._templates.wmma.definition import Definition
from tcsched._templates.wmma.pipeline import lower_pipeline
from tcsched._templates.wmma.schedule import schedule
from tcsched._templates.wmma.tiling import Tiling
from tcsched._toolchain.scheduled import device_function, flatten
from tcsched._tvm.aliases import PrimFunc


def generate(problem: Problem, gpu: Gpu, config: Config, name: str) -> Program:
    tiling = Tiling(problem, gpu, config)
    kernel = device_function(lowered(tiling), gpu.arch).with_attr("global_symbol", name)
    args = tuple(
        Extent(param.name) if param.name in tiling.extents else Pointer(param.name.partition("_flat")[0])
        for param in kernel.params
    )
    launch = Launch(
        name=name,
        grid=(output_tiles(problem.view, config) * config["split_k"], 1, 1),
        block=(WARP, tiling.warps, 1),
        shared_bytes=tiling.shared_bytes,
        args=args,
        tiling=tiling.grid if tiling.extents else (),
    )
    return assemble(problem, config, gpu.arch, (kernel, launch))


def lowered(tiling: Tiling) -> PrimFunc:
    """A function of the run-time extents, and then of each of `tiling.accesses` as one flat array."""
    flat = flatten(schedule(Definition(tiling).function, tiling).mod["main"])
    function = flat.with_body(lower_pipeline(flat.body, tiling)).with_attr("global_symbol", "main")
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": function}))["main"]
