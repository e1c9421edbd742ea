"""A warp's accumulator in registers, as both mma and wgmma lay it out."""

from tcsched._gpus import WARP
from tcsched._templates.gemm.fragments import MMA_M, MMA_N, QUAD
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._tvm.aliases import PrimExpr

ROWS_AT_ONCE = WARP // QUAD


class Accumulator:
    """Tiles of 16×8, starting at zero. In each, a lane holds two neighbouring columns of two rows that lie 8 apart."""

    def __init__(self, kernel: KernelBuilder, dtype: str, row_tiles: int, columns: int) -> None:
        self.dtype = dtype
        count, register_type = (2, "uint32") if dtype == "float16" else (4, dtype)
        self.tiles = [
            [kernel.registers("accumulator", count, register_type) for _ in range(columns // MMA_N)]
            for _ in range(row_tiles)
        ]
        self.rows = [[register for tile in row for register in tile] for row in self.tiles]
        for row in self.rows:
            for register in row:
                kernel.assign(register, 0)

    def pair(self, row: int, tile: int) -> list[PrimExpr]:
        """The registers of this lane's two columns in a tile, `row` rows below its first: 0, 8, 16 and so on."""
        registers = self.tiles[row // MMA_M][tile]
        half = len(registers) // 2
        return registers[half:] if row % MMA_M else registers[:half]

    def values(self, registers: list[PrimExpr]) -> list[PrimExpr]:
        return ptx.unpack(registers, "float16", 2 * len(registers)) if self.dtype == "float16" else registers
