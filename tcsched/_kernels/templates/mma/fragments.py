"""A warp's fragments of the operands."""

from tcsched._kernels.hardware import MMA_K_BYTES, MMA_M
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy
from tcsched._kernels.templates.tirx.ptx import mma
from tcsched._kernels.templates.tirx.ptx.mma import MATRIX_LINES
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Role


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
        first, second = lane // MATRIX_LINES % 2, lane // (2 * MATRIX_LINES)
        own_half, k_half = (first, second) if copy.role == Role.ROW else (second, first)
        line, byte = self._line_and_byte(warp_start + own_half * MATRIX_LINES, k_half * (MMA_K_BYTES // 2))
        self._offset = kernel.let(f"{name}_offset", copy.shared_tile.offset(line + lane % MATRIX_LINES, byte))

    def load(self, into: int, stage: PrimExpr, k_step: int) -> None:
        for fragment, start in zip(self.sets[into], self._starts, strict=True):
            line, byte = self._line_and_byte(start, k_step * MMA_K_BYTES)
            address = self.copy.shared_tile.moved(stage, self._offset, line, byte)
            mma.load_matrices(self.kernel, fragment, address, transposed=not self.copy.kind.k_major)

    def take_second_set(self) -> None:
        """For a K tile of a single step, whose next trip starts from the first set again."""
        for first, second in zip(*self.sets, strict=True):
            for register, value in zip(first, second, strict=True):
                self.kernel.assign(register, value)

    def _line_and_byte(self, own: PrimExpr, k_byte: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        size = self.copy.access.itemsize
        return (own, k_byte) if self.copy.kind.k_major else (k_byte // size, own * size)
