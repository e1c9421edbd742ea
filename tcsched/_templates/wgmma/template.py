"""The `wgmma` kernel: persistent blocks, in each of which a producer warpgroup feeds one or two consumers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tcsched._configs import wgmma as plan
from tcsched._configs.rules import WARP, output_tiles
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.problem import Problem, Program
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, divide
from tcsched._templates.tirx.output import assemble, product_sink
from tcsched._templates.tirx.tiles import Tile, locate_tile
from tcsched._templates.wgmma.consumer import Consumer
from tcsched._templates.wgmma.producer import Producer
from tcsched._templates.wgmma.ring import Ring
from tcsched._templates.wgmma.writer import Writer
from tcsched._workloads.gemm.views import GemmView


def generate(problem: Problem, gpu: Gpu, config: Config, name: str) -> Program:
    view, rules = problem.view, plan.WgmmaRules()
    kernel = KernelBuilder(name, rules.threads(config))
    # Dynamic shared memory promises less alignment than the swizzle needs.
    shared = kernel.let("aligned", (kernel.shared_memory() + (plan.SWIZZLE_ALIGNMENT - 1)) & -plan.SWIZZLE_ALIGNMENT)
    slabs = shared + config["stages"] * plan.stage_bytes(view, config)
    ring = Ring(kernel, shared, slabs + plan.slabs_bytes(config), config["stages"], plan.stage_bytes(view, config))
    producer = Producer(kernel, view, config, ring)
    with kernel.when(kernel.thread == WARP):
        producer.prefetch_maps()
    ring.set_up(writers=producer.arrivals, readers=config["warps_m"])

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
        consumer = Consumer(kernel, view, config, ring, consumer_warp // plan.WARPGROUP_WARPS)
        writer = Writer(kernel, view, config, product_sink(problem, config), slabs, consumer_warp)
        with _each_tile(kernel, view, config) as tile:
            writer.write(tile, consumer.first_row, consumer.multiply(tile))
        writer.drain()

    tiles = output_tiles(view, config) * config["split_k"]
    gemm = kernel.finish_persistent(tiles, gpu.sms, rules.shared_bytes(view, config))
    return assemble(problem, config, gpu.arch, gemm)


def _uniform_warp_index(kernel: KernelBuilder) -> Any:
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
