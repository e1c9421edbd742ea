"""A warp's accumulator in registers, as both mma and wgmma lay it out."""

from collections.abc import Sequence

from tcsched._kernels.hardware import MMA_M, MMA_N
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx import mma
from tcsched._kernels.templates.tirx.ptx.mma import Fragment
from tcsched._kernels.templates.tirx.ptx.packing import unpack
from tcsched._tvm.aliases import PrimExpr


class Accumulator:
    """Tiles of 16×8, starting at zero. In each, a lane holds two neighbouring columns of two rows that lie 8 apart."""

    def __init__(self, kernel: KernelBuilder, dtype: str, row_tiles: int, columns: int) -> None:
        self.kernel, self.dtype = kernel, dtype
        count, register_type = (2, "uint32") if dtype == "float16" else (4, dtype)
        self.tiles = [
            [kernel.registers("accumulator", count, register_type) for _ in range(columns // MMA_N)]
            for _ in range(row_tiles)
        ]
        self.rows = [[register for tile in row for register in tile] for row in self.tiles]
        self.registers = [register for row in self.rows for register in row]
        for register in self.registers:
            kernel.assign(register, 0)

    def add_product(self, a: Sequence[Fragment], b: Sequence[Fragment]) -> None:
        """One K step of mma.sync, with a fragment for each row of tiles and one for each column of them."""
        rows = list(zip(self.tiles, a, strict=True))
        for column, right in enumerate(b):
            # Down one column and up the next, so that each mma shares an operand with the last: the register file keeps
            # that one at hand.
            for row, left in reversed(rows) if column % 2 else rows:
                mma.multiply(self.kernel, self.dtype, row[column], left, right)

    def pair(self, row: int, tile: int) -> list[PrimExpr]:
        """The registers of this lane's two columns in a tile, `row` rows below its first: 0, 8, 16 and so on."""
        registers = self.tiles[row // MMA_M][tile]
        half = len(registers) // 2
        return registers[half:] if row % MMA_M else registers[:half]

    def values(self, registers: list[PrimExpr]) -> list[PrimExpr]:
        return unpack(registers, "float16", 2 * len(registers)) if self.dtype == "float16" else registers
