"""The `wgmma` kernel: persistent blocks, in each of which a producer warpgroup feeds up to three consumers."""

from tcsched._gpus import WARP, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Program
from tcsched._templates.gemm.grid import output_tiles
from tcsched._templates.gemm.problem import Problem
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
from tcsched._templates.wgmma import plan
from tcsched._templates.wgmma.consumer import Consumer
from tcsched._templates.wgmma.epilogue import TmaEpilogue


def generate(problem: Problem, gpu: Gpu, config: Config, name: str) -> Program:
    view, layout = problem.view, plan.shared_layout(problem.view, config)
    kernel = KernelBuilder(name, WARPGROUP + WARP * plan.consumer_warps(config))
    shared = aligned_shared_memory(kernel)
    pipeline = Pipeline(kernel, shared, shared + layout.pipeline_barriers, config["stages"], stage_bytes(view, config))
    producer = Producer(kernel, view, config, pipeline)
    with kernel.when(kernel.thread == WARP):
        producer.prefetch_maps()
    with kernel.when(kernel.thread == WARPGROUP):  # a consumer, which has nothing else to do yet
        pipeline.initialize(writers=producer.arrivals, readers=config["warps_m"])
        for index in range(plan.consumers(config) if plan.is_pingpong(config) else 0):
            initialize_barrier(kernel, shared + (layout.order_barriers + index * BARRIER_BYTES), WARPGROUP_WARPS)
        for index in range(plan.consumer_warps(config) if staged_residual(view, config) else 0):
            initialize_barrier(kernel, shared + (layout.residual_barriers + index * BARRIER_BYTES), 1)
        fence_async_proxy(kernel)  # TMA will signal these barriers
    ptx.block_barrier(kernel)

    warp = uniform_warp_index(kernel)
    producer_registers, consumer_registers = plan.register_shares(view, config)
    with kernel.when(warp < WARPGROUP_WARPS):
        _set_registers(kernel, config, "dec", producer_registers)
        with kernel.when(kernel.thread < producer.threads):
            with each_tile(kernel, view, config) as tile:
                producer.fill(tile)
            producer.drain()
    with kernel.otherwise():
        _set_registers(kernel, config, "inc", consumer_registers)
        consumer_warp = kernel.let("consumer_warp", warp - WARPGROUP_WARPS)
        index = kernel.let("consumer", consumer_warp // WARPGROUP_WARPS)
        consumer = Consumer(kernel, view, config, pipeline, index, shared + layout.order_barriers)
        epilogue = TmaEpilogue(kernel, view, config, gemm_destination(problem, config), shared, consumer_warp)
        with each_tile(kernel, view, config, consumer.first_tile, config["tiles_in_flight"]) as tile:
            epilogue.request_inputs(tile, consumer.first_row)
            epilogue.write(consumer.multiply(tile))
        epilogue.staging.drain()

    tiles = output_tiles(view, config) * config["split_k"]
    return assemble(problem, config, gpu.arch, kernel.finish_persistent(tiles, gpu.sms, layout.nbytes))


def _set_registers(kernel: KernelBuilder, config: Config, direction: str, count: int) -> None:
    if plan.consumers(config) > 1:
        ptx.instruction(kernel, f"setmaxnreg.{direction}.sync.aligned.u32 {count};")
