"""A warp's fragments of the operands."""

from collections.abc import Sequence
from typing import Protocol

from tcsched._kernels.hardware import MMA_K_BYTES, MMA_M
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy
from tcsched._kernels.templates.tirx.ptx import mma
from tcsched._kernels.templates.tirx.ptx.mma import MATRIX_LINES
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Role


class WarpOperands(Protocol):
    """How a warp multiplies a stage, in steps along K. Each step is loaded before the one ahead of it is multiplied."""

    steps: int

    def load(self, into: int, stage: Sequence[PrimExpr], k_tile: PrimExpr, k_step: int) -> None:
        """Into one of two sets of registers. `stage` has the address of each copy's part."""

    def multiply(self, accumulator: Accumulator, k_tile: PrimExpr, k_step: int) -> None: ...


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


class Operands:
    """Both operands as ldmatrix loads them. A step is one MMA's share of K."""

    def __init__(self, a: Fragments, b: Fragments, steps: int) -> None:
        self._fragments, self.steps = (a, b), steps

    def load(self, into: int, stage: Sequence[PrimExpr], k_tile: PrimExpr, k_step: int) -> None:
        for fragments, address in zip(self._fragments, stage, strict=True):
            fragments.load(into, address, k_step)

    def multiply(self, accumulator: Accumulator, k_tile: PrimExpr, k_step: int) -> None:
        a, b = (fragments.sets[k_step % 2] for fragments in self._fragments)
        accumulator.add_product(a, [half for four in b for half in (four[:2], four[2:])])
        if self.steps == 1:
            for fragments in self._fragments:
                fragments.take_second_set()
