"""Which of a block's rows a lane holds. All three templates leave a warp its rows as mma.sync's accumulator does."""

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import MMA_M, QUAD, ROWS_AT_ONCE
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._tvm.aliases import PrimExpr


class WarpRows:
    """The block's first warps have `count` rows each. A lane's row is named by how far it lies below its first."""

    def __init__(self, kernel: KernelBuilder, count: int) -> None:
        self.kernel = kernel
        self.lane = kernel.let("lane", kernel.thread % WARP)
        self.in_quad = kernel.let("in_quad", self.lane % QUAD)
        self.first = kernel.let("warp_row", kernel.thread // WARP * count)
        self.of_lane = {down: self.first + self.lane // QUAD + down for down in range(0, count, ROWS_AT_ONCE)}


def by_row(accumulator: Accumulator) -> dict[int, list[PrimExpr]]:
    downs, tiles = range(0, len(accumulator.tiles) * MMA_M, ROWS_AT_ONCE), range(len(accumulator.tiles[0]))
    return {down: [value for tile in tiles for value in accumulator.pair(down, tile)] for down in downs}
