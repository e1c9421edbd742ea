"""A warp's fragments of the operands, and their multiplication."""

from tcsched._templates.gemm.fragments import MMA_K_BYTES, MMA_M
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import Accumulator
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._templates.tirx.operand_copy import OperandCopy
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Role

_MMA_BY_ACCUMULATOR = {
    "float32": "m16n8k16.row.col.f32.f16.f16.f32",
    "float16": "m16n8k16.row.col.f16.f16.f16.f16",
    "int32": "m16n8k32.row.col.s32.s8.s8.s32",
}
_MATRIX = 8  # ldmatrix moves matrices of 8 lines of 16 bytes


class Fragments:
    """One operand's fragments for a warp, twice over: one set is multiplied while the next is loaded."""

    def __init__(
        self, kernel: KernelBuilder, copy: OperandCopy, lane: PrimExpr, warp_start: PrimExpr, warp_extent: int
    ) -> None:
        self.kernel, self.copy = kernel, copy
        self._starts = range(0, warp_extent, MMA_M)
        name = "a" if copy.role == Role.ROW else "b"
        self.sets = [[kernel.registers(f"{name}_fragment", 4, "uint32") for _ in self._starts] for _ in range(2)]
        # Each group of eight lanes names the lines of one matrix. mma wants A's four with rows changing first, and
        # B's with K changing first.
        first, second = lane // _MATRIX % 2, lane // (2 * _MATRIX)
        own_half, k_half = (first, second) if copy.role == Role.ROW else (second, first)
        line, byte = self._line_and_byte(warp_start + own_half * _MATRIX, k_half * (MMA_K_BYTES // 2))
        self._offset = kernel.let(f"{name}_offset", copy.swizzle.offset(line + lane % _MATRIX, byte))

    def load(self, into: int, stage: PrimExpr, k_step: int) -> None:
        transposed = "" if self.copy.kind.k_major else ".trans"
        for fragment, start in zip(self.sets[into], self._starts, strict=True):
            address = self.copy.swizzle.moved(stage, self._offset, *self._line_and_byte(start, k_step * MMA_K_BYTES))
            text = f"ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 {{fragment}}, [{{address}}];"
            ptx.instruction(self.kernel, text, fragment=ptx.Written(fragment), address=address)

    def take_second_set(self) -> None:
        """For a K tile of a single step, whose next trip starts from the first set again."""
        for first, second in zip(*self.sets, strict=True):
            for register, value in zip(first, second, strict=True):
                self.kernel.assign(register, value)

    def _line_and_byte(self, own: PrimExpr, k_byte: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        size = self.copy.access.itemsize
        return (own, k_byte) if self.copy.kind.k_major else (k_byte // size, own * size)


def multiply(kernel: KernelBuilder, accumulator: Accumulator, a: list[list[PrimExpr]], b: list[list[PrimExpr]]) -> None:
    text = f"mma.sync.aligned.{_MMA_BY_ACCUMULATOR[accumulator.dtype]} {{d}}, {{a}}, {{b}}, {{d}};"
    rows = list(enumerate(accumulator.tiles))
    for j in range(len(accumulator.tiles[0])):
        # Down one column and up the next, so that each mma shares an operand with the last: the register file keeps
        # that one at hand.
        for i, row in reversed(rows) if j % 2 else rows:
            tile = ptx.Written(row[j], also_read=True)
            ptx.instruction(kernel, text, d=tile, a=a[i], b=b[j // 2][j % 2 * 2 :][:2])
