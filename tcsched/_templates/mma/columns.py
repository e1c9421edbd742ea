"""Giving each lane a run of neighbouring columns, so that it can store 16 bytes at once.

mma leaves a lane two columns of every eight. Where B is copied line by line, its lines are put in the order that makes
those pairs neighbours, which costs nothing. Otherwise the four lanes of a quad trade pairs by shuffles.
"""

from dataclasses import dataclass
from typing import Any

from tcsched._configs.mma import MMA_N
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, select
from tcsched._templates.tirx.sums import QUAD


@dataclass(frozen=True)
class ColumnRuns:
    tiles: int  # of 8 columns, that one run is drawn from
    reorders_b: bool

    @property
    def length(self) -> int:
        return 2 * self.tiles

    def column_of_line(self, line: Any) -> Any:
        """Which column of the block's tile this line of B holds."""
        group = MMA_N * self.tiles
        in_quad, tile = line % MMA_N // 2, line % group // MMA_N
        return line // group * group + in_quad * self.length + tile * 2 + line % 2

    def first_column(self, in_quad: Any) -> Any:
        """Where a lane's run starts, among the columns of its tiles."""
        if self.tiles == 2 and not self.reorders_b:
            in_quad = in_quad % 2 * 2 + in_quad // 2  # one trade leaves the middle two runs swapped
        return in_quad * self.length

    def gather(self, kernel: KernelBuilder, pairs: list[list[Any]], in_quad: Any) -> list[Any]:
        """A lane's run, from its pair in each of the tiles."""
        if not self.reorders_b and self.tiles > 1:
            # Each trade swaps one bit of the lane with one of the tile's top bits.
            step = max(1, self.tiles // QUAD)
            for lane_bit in (1, 2)[: self.tiles // 2]:
                pairs = _trade(kernel, pairs, in_quad, lane_bit, lane_bit * step)
            pairs = [pairs[index % QUAD * step + index // QUAD] for index in range(self.tiles)]
        return [register for pair in pairs for register in pair]


def _trade(
    kernel: KernelBuilder, pairs: list[list[Any]], in_quad: Any, lane_bit: int, tile_bit: int
) -> list[list[Any]]:
    upper = (in_quad & lane_bit) != 0
    traded = [list(pair) for pair in pairs]
    for low in (index for index in range(len(pairs)) if not index & tile_bit):
        for slot, (first, second) in enumerate(zip(pairs[low], pairs[low + tile_bit], strict=True)):
            dtype = str(first.ty.dtype)
            (received,) = kernel.registers("received", 1, dtype)
            text = "shfl.sync.bfly.b32 {received}, {sent}, {bit}, 31, 0xffffffff;"
            sent = select(upper, first, second, dtype)
            ptx.instruction(kernel, text, received=ptx.Written(received), sent=sent, bit=lane_bit)
            traded[low][slot] = kernel.let("traded", select(upper, received, first, dtype))
            traded[low + tile_bit][slot] = kernel.let("traded", select(upper, second, received, dtype))
    return traded
