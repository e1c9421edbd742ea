"""The `tcgen05` kernel: persistent blocks of a producer, one thread that issues MMAs, and epilogue warps."""

import dataclasses

from tcsched._gpus import WARP, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Program
from tcsched._templates.gemm.grid import output_tiles
from tcsched._templates.gemm.problem import Problem
from tcsched._templates.tcgen05 import plan, tensor_memory
from tcsched._templates.tcgen05.epilogue import TensorMemoryEpilogue
from tcsched._templates.tcgen05.mma import MmaIssuer
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._templates.tirx.output import assemble, gemm_destination
from tcsched._templates.warp_specialized.block import aligned_shared_memory, each_tile, uniform_warp_index
from tcsched._templates.warp_specialized.pipeline import Pipeline, fence_async_proxy, initialize_barrier
from tcsched._templates.warp_specialized.plan import (
    BARRIER_BYTES,
    WARPGROUP,
    WARPGROUP_WARPS,
    stage_bytes,
    staged_residual,
)
from tcsched._templates.warp_specialized.producer import Producer
from tcsched._tvm.aliases import PrimExpr


def generate(problem: Problem, gpu: Gpu, config: Config, name: str) -> Program:
    view, layout = problem.view, plan.shared_layout(problem.view, config)
    kernel = KernelBuilder(name, plan.threads(config))
    shared, warp = aligned_shared_memory(kernel), uniform_warp_index(kernel)
    mma_warp = WARPGROUP_WARPS + plan.epilogue_warps(config)
    stages = Pipeline(kernel, shared, shared + layout.pipeline_barriers, config["stages"], stage_bytes(view, config))
    producer = Producer(kernel, view, config, stages)

    def accumulators_at(address: PrimExpr) -> Pipeline:
        barriers = shared + layout.accumulator_barriers
        return Pipeline(kernel, address, barriers, plan.ACCUMULATORS, plan.accumulator_columns(config))

    with kernel.when(kernel.thread == WARP):
        producer.prefetch_maps()
    with kernel.when(kernel.thread == WARPGROUP):
        stages.initialize(writers=producer.arrivals, readers=1)
        accumulators_at(0).initialize(writers=1, readers=WARP * plan.epilogue_warps(config))
        for index in range(plan.epilogue_warps(config) if staged_residual(view, config) else 0):
            initialize_barrier(kernel, shared + (layout.residual_barriers + index * BARRIER_BYTES), 1)
        fence_async_proxy(kernel)  # TMA will signal these barriers
    with kernel.when(warp == mma_warp):
        tensor_memory.allocate(kernel, shared + layout.allocation, plan.allocated_columns(config))
    ptx.block_barrier(kernel)

    with kernel.when(warp < WARPGROUP_WARPS), kernel.when(kernel.thread < producer.threads):
        with each_tile(kernel, view, config) as tile:
            producer.fill(tile)
        producer.drain()
    with kernel.otherwise():
        (word,) = ptx.load_shared(kernel, shared + layout.allocation, 4)
        allocation = kernel.let("allocation", word.astype("int32"))
        with kernel.when(warp == mma_warp):
            with kernel.when(_is_elected(kernel)):
                issuer = MmaIssuer(kernel, view, config, stages, accumulators_at(allocation))
                with each_tile(kernel, view, config) as tile:
                    issuer.multiply(tile)
                issuer.drain()
            ptx.instruction(kernel, "bar.warp.sync 0xffffffff;")
            tensor_memory.fence_after_waiting(kernel)
            tensor_memory.free(kernel, allocation, plan.allocated_columns(config))
        with kernel.otherwise():
            destination, own = gemm_destination(problem, config), kernel.let("epilogue_warp", warp - WARPGROUP_WARPS)
            epilogue = TensorMemoryEpilogue(kernel, view, config, destination, accumulators_at(allocation), shared, own)
            with each_tile(kernel, view, config) as tile:
                epilogue.write(tile)
            epilogue.staging.drain()

    tiles = output_tiles(view, config) * config["split_k"]
    program = assemble(problem, config, gpu.arch, kernel.finish_persistent(tiles, gpu.sms, layout.nbytes))
    return dataclasses.replace(program, arch=f"sm_{gpu.capability}a")


def _is_elected(kernel: KernelBuilder) -> PrimExpr:
    """True in one lane of the warp. ptxas knows that of elect.sync, and so keeps descriptors in uniform registers."""
    (elected,) = kernel.registers("elected", 1, "int32")
    text = ".reg .pred leader; elect.sync _|leader, 0xffffffff; selp.b32 {elected}, 1, 0, leader;"
    ptx.instruction(kernel, text, elected=ptx.Written(elected))
    return elected != 0
