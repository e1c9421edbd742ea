"""How a warp multiplies a stage of A and of packed weights."""

from collections.abc import Sequence

from tcsched._kernels.hardware import MMA_M, MMA_N, QUAD, ROWS_AT_ONCE, WORD_BYTES
from tcsched._kernels.templates.mma.codegen import Block
from tcsched._kernels.templates.mma_packed.block_values import BlockValuesCopy, BlockValuesReader
from tcsched._kernels.templates.mma_packed.plan import (
    LANE_K,
    QUAD_K,
    STEP_K,
    STEPS_IN_RUN,
    loaded_rows,
    masks_weights,
    packed_bytes,
    packed_workload,
)
from tcsched._kernels.templates.mma_packed.widening import Pair, Widening, pairs_of
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import select, typed
from tcsched._kernels.templates.tirx.iterators import GemmIndex
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy
from tcsched._kernels.templates.tirx.ptx import halves, memory
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES

_HALF_BYTES = 2
_STEP_WORDS = STEP_K * _HALF_BYTES // WORD_BYTES


class PackedOperands:
    """A step takes eight of each lane's weights. Every other step loads a whole run of them, and its scale."""

    def __init__(self, block: Block, w_copy: OperandCopy, value_copies: Sequence[BlockValuesCopy]) -> None:
        kernel, in_quad, quad = block.kernel, block.lane % QUAD, block.lane // QUAD
        self.kernel, self.workload, self._tile = kernel, packed_workload(block.view), block.tile
        self._block_k, self._in_quad = block.config["block_k"], in_quad
        self.steps = self._block_k // QUAD_K * STEPS_IN_RUN

        self._a_tile, self._w_tile = block.a_copy.shared_tile, w_copy.shared_tile
        self._run_bytes = packed_bytes(self.workload, LANE_K)
        first_line = kernel.let("weight_line", block.warp_column + quad)
        self._a_offset = kernel.let(
            "a_offset", self._a_tile.offset(block.warp_row + quad, in_quad * LANE_K * _HALF_BYTES)
        )
        self._w_offset = kernel.let("w_offset", self._w_tile.offset(first_line, in_quad * self._run_bytes))
        self._lines = range(0, block.warp_n, MMA_N)
        lines = [GemmIndex(first_line, line) for line in self._lines]
        self._readers = [BlockValuesReader(copy, lines, in_quad) for copy in value_copies]

        self._warp_m, rows = block.warp_m, range(0, loaded_rows(block.view, block.config), ROWS_AT_ONCE)
        self._a_sets = [{row: kernel.registers("a_row", _STEP_WORDS, "uint32") for row in rows} for _ in range(2)]
        # For each line, a run's words and then its values. The next run is loaded while this one is still in use.
        count = self._run_bytes // WORD_BYTES + len(self._readers)
        self._run, self._next_run = ([kernel.registers("run", count, "uint32") for _ in lines] for _ in range(2))

    def load(self, into: int, stage: Sequence[PrimExpr], k_tile: PrimExpr, k_step: int) -> None:
        a_stage, w_stage, *value_stages = stage
        run, step_in_run = divmod(k_step, STEPS_IN_RUN)
        a_byte = (run * QUAD_K + step_in_run * STEP_K) * _HALF_BYTES
        for row, registers in self._a_sets[into].items():
            address = self._a_tile.moved(a_stage, self._a_offset, row, a_byte)
            self._assign(registers, memory.load_shared(self.kernel, address, VECTOR_BYTES))
        if step_in_run:
            return
        values = [reader.load(at, k_tile, run) for reader, at in zip(self._readers, value_stages, strict=True)]
        for line, registers, *own_values in zip(self._lines, self._next_run, *values, strict=True):
            address = self._w_tile.moved(w_stage, self._w_offset, line, run * QUAD * self._run_bytes)
            self._assign(registers, [*memory.load_shared(self.kernel, address, self._run_bytes), *own_values])

    def multiply(self, accumulator: Accumulator, k_tile: PrimExpr, k_step: int) -> None:
        run, step_in_run = divmod(k_step, STEPS_IN_RUN)
        if step_in_run == 0:
            for registers, loaded in zip(self._run, self._next_run, strict=True):
                self._assign(registers, loaded)
        b = [self._widened(registers, step_in_run) for registers in self._run]
        if masks_weights(self.workload, self._block_k):
            masks = self._masks(k_tile * self._block_k + (run * QUAD_K + step_in_run * STEP_K))
            b = [[word & mask for word, mask in zip(words, masks, strict=True)] for words in b]
        a = {row: self._paired(words) for row, words in self._a_sets[k_step % 2].items()}
        no_row = [typed(0, "uint32")] * _STEP_WORDS
        tiles = [(a.get(row, no_row), a.get(row + ROWS_AT_ONCE, no_row)) for row in range(0, self._warp_m, MMA_M)]
        for first in range(0, _STEP_WORDS, 2):
            fragments = [[upper[first], lower[first], upper[first + 1], lower[first + 1]] for upper, lower in tiles]
            accumulator.add_product(fragments, [words[first : first + 2] for words in b])

    def _widened(self, run: Sequence[PrimExpr], step_in_run: int) -> list[PrimExpr]:
        """The compiler shares the work on a run's scale and zero point between its steps."""
        words = self._run_bytes // WORD_BYTES
        values = {reader.plan.tensor.name: word for reader, word in zip(self._readers, run[words:], strict=True)}
        each = words // STEPS_IN_RUN
        return Widening(self.kernel, self.workload, values).widen(run[step_in_run * each :][:each])

    def _paired(self, words: Sequence[PrimExpr]) -> list[PrimExpr]:
        """Eight neighbours in a row of A, paired as the weights are."""

        def joined(pair: Pair) -> PrimExpr:
            if pair.high == pair.low + 1:
                return words[pair.low // 2]
            return halves.permute_bytes(words[pair.low // 2], words[pair.high // 2], 0x7632 if pair.low % 2 else 0x5410)

        return [self.kernel.let("a_pair", joined(pair)) for pair in pairs_of(self.workload)]

    def _masks(self, step_start: PrimExpr) -> list[PrimExpr]:
        """For each pair of a step, ones in the halves that lie before K's end."""
        left = self.kernel.let("k_left", self.workload.k - self._tile.k_start - self._in_quad * LANE_K - step_start)
        return [
            self.kernel.let("mask", select(left > pair.high, 0xFFFFFFFF, select(left > pair.low, 0xFFFF, 0), "uint32"))
            for pair in pairs_of(self.workload)
        ]

    def _assign(self, registers: Sequence[PrimExpr], values: Sequence[PrimExpr]) -> None:
        for register, value in zip(registers, values, strict=True):
            self.kernel.assign(register, value)
