"""The `wgmma` kernel: persistent blocks, in each of which a producer warpgroup feeds one or two consumers."""

import contextlib
from collections.abc import Iterator

from tcsched._gpus import WARP, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Program
from tcsched._templates.gemm.grid import output_tiles
from tcsched._templates.gemm.problem import Problem
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, divide
from tcsched._templates.tirx.output import assemble, gemm_destination
from tcsched._templates.tirx.tiles import Tile, locate_tile
from tcsched._templates.wgmma import plan
from tcsched._templates.wgmma.consumer import Consumer
from tcsched._templates.wgmma.epilogue import TmaEpilogue
from tcsched._templates.wgmma.pipeline import Pipeline
from tcsched._templates.wgmma.producer import Producer
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.views import GemmView


def generate(problem: Problem, gpu: Gpu, config: Config, name: str, shared_bytes: int) -> Program:
    view = problem.view
    kernel = KernelBuilder(name, plan.WARPGROUP + WARP * config["warps_m"])
    # Dynamic shared memory promises less alignment than the swizzle needs.
    shared = kernel.let("aligned", (kernel.shared_memory() + (plan.SWIZZLE_ALIGNMENT - 1)) & -plan.SWIZZLE_ALIGNMENT)
    staging = shared + config["stages"] * plan.stage_bytes(view, config)
    pipeline = Pipeline(
        kernel, shared, staging + plan.staging_bytes(config), config["stages"], plan.stage_bytes(view, config)
    )
    producer = Producer(kernel, view, config, pipeline)
    with kernel.when(kernel.thread == WARP):
        producer.prefetch_maps()
    pipeline.set_up(writers=producer.arrivals, readers=config["warps_m"])

    warp = _uniform_warp_index(kernel)
    with kernel.when(warp < plan.WARPGROUP_WARPS):
        _set_registers(kernel, config, "dec", plan.register_shares(view)[0])
        with kernel.when(kernel.thread < producer.threads):
            with _each_tile(kernel, view, config) as tile:
                producer.fill(tile)
            producer.drain()
    with kernel.otherwise():
        _set_registers(kernel, config, "inc", plan.register_shares(view)[1])
        consumer_warp = kernel.let("consumer_warp", warp - plan.WARPGROUP_WARPS)
        consumer = Consumer(kernel, view, config, pipeline, consumer_warp // plan.WARPGROUP_WARPS)
        epilogue = TmaEpilogue(kernel, view, config, gemm_destination(problem, config), staging, consumer_warp)
        with _each_tile(kernel, view, config) as tile:
            epilogue.write(tile, consumer.first_row, consumer.multiply(tile))
        epilogue.drain()

    tiles = output_tiles(view, config) * config["split_k"]
    gemm = kernel.finish_persistent(tiles, gpu.sms, shared_bytes)
    return assemble(problem, config, gpu.arch, gemm)


def _uniform_warp_index(kernel: KernelBuilder) -> PrimExpr:
    """The shuffle shows ptxas that all lanes agree, so descriptors can live in uniform registers."""
    (warp,) = kernel.registers("warp", 1, "int32")
    text = "shfl.sync.idx.b32 {warp}, {own}, 0, 31, 0xffffffff;"
    ptx.instruction(kernel, text, warp=ptx.Written(warp), own=kernel.thread // WARP)
    return kernel.let("warp", warp)


def _set_registers(kernel: KernelBuilder, config: Config, direction: str, count: int) -> None:
    """With a single consumer every thread can have all 255 from the start."""
    if plan.consumers(config) > 1:
        ptx.instruction(kernel, f"setmaxnreg.{direction}.sync.aligned.u32 {count};")


@contextlib.contextmanager
def _each_tile(kernel: KernelBuilder, view: GemmView, config: Config) -> Iterator[Tile]:
    """A block takes every n-th tile, for a grid of n blocks, so the kernel is right on a grid of any size."""
    (blocks,) = kernel.registers("blocks", 1, "int32")
    ptx.instruction(kernel, "mov.u32 {blocks}, %%nctaid.x;", blocks=ptx.Written(blocks), pure=True)
    tiles = output_tiles(view, config) * config["split_k"]
    rounds, _ = divide(tiles - 1 - kernel.block + blocks, blocks)
    with kernel.loop("round", kernel.let("rounds", rounds)) as round_index:
        yield locate_tile(kernel, view, config, kernel.let("tile_index", kernel.block + round_index * blocks))
