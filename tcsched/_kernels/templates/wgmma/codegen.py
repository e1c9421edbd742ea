"""The `wgmma` kernel: persistent blocks, in each of which a producer warpgroup feeds up to three consumers."""

from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.hardware import WARPGROUP, WARPGROUP_WARPS
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx import mbarrier, threads
from tcsched._kernels.templates.tirx.shared_tiles import aligned_shared_memory
from tcsched._kernels.templates.warp_specialized.block import PersistentBlock
from tcsched._kernels.templates.wgmma import plan
from tcsched._kernels.templates.wgmma.consumer import Consumer
from tcsched._kernels.templates.wgmma.epilogue import TmaEpilogue
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimFunc


def gemm_kernel(problem: Problem, gpu: Gpu, config: Config, name: str) -> tuple[PrimFunc, Launch]:
    kernel = KernelBuilder(name, WARPGROUP + WARP * plan.consumer_warps(config), problem.view.workload.dynamic)
    layout, shared = plan.shared_layout(problem.view, config), aligned_shared_memory(kernel)
    block = PersistentBlock(kernel, problem, config, layout, shared)
    with block.initializing(stage_readers=config["warps_m"] * block.cluster):
        for index in range(plan.consumers(config) if plan.is_pingpong(config) else 0):
            mbarrier.initialize(kernel, shared + mbarrier.nth(layout.own_barriers, index), WARPGROUP_WARPS)
    block.sync()

    warp = threads.uniform_warp_index(kernel)
    producer_registers, consumer_registers = plan.register_shares(problem.view, config)
    with kernel.when(warp < WARPGROUP_WARPS):
        if producer_registers < consumer_registers:
            threads.set_max_registers(kernel, "dec", producer_registers)
        block.produce(warp)
    with kernel.otherwise():
        if producer_registers < consumer_registers:
            threads.set_max_registers(kernel, "inc", consumer_registers)
        consumer_warp = kernel.let("consumer_warp", warp - WARPGROUP_WARPS)
        consumer = Consumer(block, kernel.let("consumer", consumer_warp // WARPGROUP_WARPS))
        epilogue = TmaEpilogue(block, consumer_warp)
        with block.each_tile(consumer.first_tile, config["tiles_in_flight"]) as tile:
            epilogue.request_inputs(tile, consumer.first_row)
            epilogue.write(consumer.multiply(tile))
            block.reduce_if_last(tile)
        epilogue.staging.drain()
    return block.finish()
