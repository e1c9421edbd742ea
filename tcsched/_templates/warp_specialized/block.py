"""A persistent block: its shared memory, its warps' roles and the tiles that it takes."""

import contextlib
from collections.abc import Iterator

from tcsched._gpus import WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.fragments import MMA_K_BYTES
from tcsched._templates.gemm.grid import output_tiles
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, divide, total, unsigned
from tcsched._templates.tirx.tiles import Tile, locate_tile
from tcsched._templates.warp_specialized.plan import LINE_BYTES, SWIZZLE_ALIGNMENT
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.views import GemmView

DESCRIPTOR_UNIT = 16  # a matrix descriptor counts addresses and strides in these bytes


def aligned_shared_memory(kernel: KernelBuilder) -> PrimExpr:
    """Dynamic shared memory promises less alignment than the swizzle needs, so a launch asks for that much more."""
    return kernel.let("aligned", (kernel.shared_memory() + (SWIZZLE_ALIGNMENT - 1)) & -SWIZZLE_ALIGNMENT)


def uniform_warp_index(kernel: KernelBuilder) -> PrimExpr:
    """The shuffle shows ptxas that all lanes agree, so descriptors can live in uniform registers."""
    return kernel.let("warp", ptx.shuffle(kernel, kernel.thread // WARP, 0))


@contextlib.contextmanager
def each_tile(
    kernel: KernelBuilder, view: GemmView, config: Config, first: PrimExpr = 0, step: int = 1
) -> Iterator[Tile]:
    """A block takes every n-th tile, for a grid of n blocks, so the kernel is right on a grid of any size.

    Of the block's tiles, the caller takes every `step`-th from the `first`, which is below `step`.
    """
    blocks = ptx.special_register(kernel, "nctaid.x")
    tiles = output_tiles(view, config) * config["split_k"]
    rounds, _ = divide(tiles - 1 - kernel.block + blocks, blocks)
    own_rounds, _ = divide(total([rounds, step - 1 - first]), step)
    with kernel.loop("round", kernel.let("rounds", own_rounds)) as round_index:
        index = kernel.block + total([round_index * step, first]) * blocks
        yield locate_tile(kernel, view, config, kernel.let("tile_index", index))


def descriptor_start(address: PrimExpr) -> PrimExpr:
    return (address & 0x3FFFF) // DESCRIPTOR_UNIT


def descriptor_low_word(start: PrimExpr, offset: int, step: int, *, k_major: bool, itemsize: int) -> PrimExpr:
    """The address and leading offset of K step `step`, `offset` bytes into an operand's tile.

    With K contiguous, a step moves along the lines. Otherwise it moves down them, and the leading offset is the
    distance between the boxes that TMA wrote.
    """
    offset += step * (MMA_K_BYTES if k_major else MMA_K_BYTES // itemsize * LINE_BYTES)
    leading = DESCRIPTOR_UNIT if k_major else LINE_BYTES // itemsize * LINE_BYTES
    return unsigned(start + (offset // DESCRIPTOR_UNIT + (leading // DESCRIPTOR_UNIT << 16)))
