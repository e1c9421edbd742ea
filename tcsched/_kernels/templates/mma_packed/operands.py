"""How a warp multiplies a stage of A and of packed weights."""

from collections.abc import Sequence

from tcsched._kernels.hardware import MMA_M, MMA_N, QUAD, ROWS_AT_ONCE, STEP_K, WORD_BYTES
from tcsched._kernels.templates.mma.codegen import Block
from tcsched._kernels.templates.mma_packed.block_values import BlockValuesCopy, BlockValuesReader
from tcsched._kernels.templates.mma_packed.plan import (
    LANE_K,
    QUAD_K,
    STEPS_IN_RUN,
    loaded_rows,
    masks_values,
    masks_weights,
    packed_bytes,
    packed_workload,
    pairs_a_once,
    runs_per_value,
)
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import select, typed
from tcsched._kernels.templates.tirx.iterators import GemmIndex
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy
from tcsched._kernels.templates.tirx.ptx import memory
from tcsched._kernels.templates.tirx.ptx.mma import Fragment
from tcsched._kernels.templates.tirx.widening import Widening, pairs_of
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.packed import PackedDense

_HALF_BYTES = 2
_STEP_WORDS = STEP_K * _HALF_BYTES // WORD_BYTES


def write_fragments(a_copy: OperandCopy, stage: PrimExpr) -> None:
    """Replace each two of the thread's vectors that lie eight rows apart by the fragments of their step's two MMAs.

    A row past a run-time edge is not cleared again, but it only reaches outputs that are not stored.
    """
    kernel, own = a_copy.kernel, a_copy.own_addresses(stage)
    places = [(address, own[row + ROWS_AT_ONCE, k]) for (row, k), address in own.items() if row < ROWS_AT_ONCE]
    vectors = [[memory.load_shared(kernel, address, VECTOR_BYTES) for address in both] for both in places]
    for both, (upper, lower) in zip(places, vectors, strict=True):
        for address, fragment in zip(both, _fragments(packed_workload(a_copy.view), upper, lower), strict=True):
            memory.store(kernel, "shared", address, fragment, VECTOR_BYTES)


def _fragments(workload: PackedDense, upper: Sequence[PrimExpr], lower: Sequence[PrimExpr]) -> list[Fragment]:
    """Of a step's two MMAs, from eight neighbours in two rows of A. Their values are paired as the weights are."""
    words = [pair.taken_from(row) for pair in pairs_of(workload) for row in (upper, lower)]
    return [words[:_STEP_WORDS], words[_STEP_WORDS:]]


class PackedOperands:
    """A step takes eight of each lane's weights. Every other step loads a whole run of them, and any new scale."""

    def __init__(self, block: Block, w_copy: OperandCopy, value_copies: Sequence[BlockValuesCopy]) -> None:
        kernel, in_quad, quad = block.kernel, block.lane % QUAD, block.lane // QUAD
        self.kernel, self.workload, self._tile = kernel, packed_workload(block.view), block.tile
        self._block_k, self._in_quad = block.config["block_k"], in_quad
        self.steps = self._block_k // QUAD_K * STEPS_IN_RUN

        self._a_tile, self._w_tile = block.a_copy.shared_tile, w_copy.shared_tile
        self._has_fragments = pairs_a_once(block.view, block.config)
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
        words = self._run_bytes // WORD_BYTES
        if run % runs_per_value(self.workload, self._block_k) == 0:
            values = [reader.load(at, k_tile, run) for reader, at in zip(self._readers, value_stages, strict=True)]
            for registers, *own_values in zip(self._next_run, *values, strict=True):
                self._assign(registers[words:], own_values)
        for line, registers in zip(self._lines, self._next_run, strict=True):
            address = self._w_tile.moved(w_stage, self._w_offset, line, run * QUAD * self._run_bytes)
            self._assign(registers[:words], memory.load_shared(self.kernel, address, self._run_bytes))

    def multiply(self, accumulator: Accumulator, k_tile: PrimExpr, k_step: int) -> None:
        run, step_in_run = divmod(k_step, STEPS_IN_RUN)
        run_start = k_tile * self._block_k + run * QUAD_K
        if step_in_run == 0:
            self._start_run(run_start)
        b = [self._widened(registers, step_in_run) for registers in self._run]
        if masks_weights(self.workload):
            masks = self._masks(run_start + step_in_run * STEP_K)
            b = [[word & mask for word, mask in zip(words, masks, strict=True)] for words in b]
        a, no_row = self._a_sets[k_step % 2], [typed(0, "uint32")] * _STEP_WORDS
        tiles = [(a.get(row, no_row), a.get(row + ROWS_AT_ONCE, no_row)) for row in range(0, self._warp_m, MMA_M)]
        by_tile = [tile if self._has_fragments else _fragments(self.workload, *tile) for tile in tiles]
        for mma, fragments in enumerate(zip(*by_tile, strict=True)):
            accumulator.add_product(fragments, [words[2 * mma :][:2] for words in b])

    def _start_run(self, start: PrimExpr) -> None:
        for registers, loaded in zip(self._run, self._next_run, strict=True):
            self._assign(registers, loaded)
        if not masks_values(self.workload, self._block_k):
            return
        inside = self.kernel.let("run_inside", self._k_left(start) > 0)
        for registers in self._run:
            for reader, value in zip(self._readers, registers[self._run_bytes // WORD_BYTES :], strict=True):
                if reader.plan.is_float:
                    self.kernel.assign(value, select(inside, value, 0, "uint32"))

    def _k_left(self, start: PrimExpr) -> PrimExpr:
        """From this lane's first weight of the run or step at `start` to K's end."""
        return self.kernel.let("k_left", self.workload.k - self._tile.k_start - self._in_quad * LANE_K - start)

    def _widened(self, run: Sequence[PrimExpr], step_in_run: int) -> list[PrimExpr]:
        """The compiler shares the work on a run's scale and zero point between its steps."""
        words = self._run_bytes // WORD_BYTES
        values = {reader.plan.tensor.name: word for reader, word in zip(self._readers, run[words:], strict=True)}
        each = words // STEPS_IN_RUN
        return Widening(self.kernel, self.workload, values).widen(run[step_in_run * each :][:each])

    def _masks(self, step_start: PrimExpr) -> list[PrimExpr]:
        """For each pair of a step, ones in the halves that lie before K's end."""
        left = self._k_left(step_start)
        return [
            self.kernel.let("mask", select(left > pair.high, 0xFFFFFFFF, select(left > pair.low, 0xFFFF, 0), "uint32"))
            for pair in pairs_of(self.workload)
        ]

    def _assign(self, registers: Sequence[PrimExpr], values: Sequence[PrimExpr]) -> None:
        for register, value in zip(registers, values, strict=True):
            self.kernel.assign(register, value)
