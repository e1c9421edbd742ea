"""Giving each lane a vector of neighbouring columns, so that it can store 16 bytes at once.

mma leaves a lane two columns of every eight. Where B is copied line by line, its lines are put in the order that makes
those pairs neighbours, which costs nothing. Otherwise the four lanes of a quad exchange pairs by shuffles.
"""

from dataclasses import dataclass

from tcsched._kernels.hardware import MMA_N, QUAD
from tcsched._kernels.templates.tirx.builder import KernelBuilder, select
from tcsched._kernels.templates.tirx.ptx import threads
from tcsched._tvm.aliases import PrimExpr


@dataclass(frozen=True)
class ColumnVectors:
    tiles: int  # of 8 columns, that one vector is drawn from
    reorders_b: bool

    @property
    def length(self) -> int:
        return 2 * self.tiles

    def column_of_line(self, line: PrimExpr) -> PrimExpr:
        """Which column of the block's tile this line of B holds."""
        group = MMA_N * self.tiles
        in_quad, tile = line % MMA_N // 2, line % group // MMA_N
        return line // group * group + in_quad * self.length + tile * 2 + line % 2

    def first_column(self, in_quad: PrimExpr) -> PrimExpr:
        """Where a lane's vector starts, among the columns of its tiles."""
        if self.tiles == 2 and not self.reorders_b:
            in_quad = in_quad % 2 * 2 + in_quad // 2  # one exchange leaves the middle two vectors swapped
        return in_quad * self.length

    def gather(self, kernel: KernelBuilder, pairs: list[list[PrimExpr]], in_quad: PrimExpr) -> list[PrimExpr]:
        """A lane's vector, from its pair in each of the tiles."""
        if not self.reorders_b and self.tiles > 1:
            # Each exchange swaps one bit of the lane with one of the tile's top bits.
            step = max(1, self.tiles // QUAD)
            for lane_bit in (1, 2)[: self.tiles // 2]:
                pairs = _exchange(kernel, pairs, in_quad, lane_bit, lane_bit * step)
            pairs = [pairs[index % QUAD * step + index // QUAD] for index in range(self.tiles)]
        return [register for pair in pairs for register in pair]


def _exchange(
    kernel: KernelBuilder, pairs: list[list[PrimExpr]], in_quad: PrimExpr, lane_bit: int, tile_bit: int
) -> list[list[PrimExpr]]:
    upper = (in_quad & lane_bit) != 0
    exchanged = [list(pair) for pair in pairs]
    for low in (index for index in range(len(pairs)) if not index & tile_bit):
        for slot, (first, second) in enumerate(zip(pairs[low], pairs[low + tile_bit], strict=True)):
            dtype = str(first.ty.dtype)
            received = threads.shuffle(kernel, select(upper, first, second, dtype), lane_bit, "bfly")
            exchanged[low][slot] = kernel.let("exchanged", select(upper, received, first, dtype))
            exchanged[low + tile_bit][slot] = kernel.let("exchanged", select(upper, second, received, dtype))
    return exchanged
