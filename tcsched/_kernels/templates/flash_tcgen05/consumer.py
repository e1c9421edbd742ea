"""A consumer warpgroup: the softmax of its 128 rows, the rescaling of their output, and its store."""

import functools

from tvm import tirx

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import MMA_M, WARPGROUP_WARPS
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.attention.rows import by_row
from tcsched._kernels.templates.attention.warp_specialized.block import SpecializedBlock
from tcsched._kernels.templates.attention.warp_specialized.rows import ConsumerRows
from tcsched._kernels.templates.flash_tcgen05.plan import OUTPUT_COLUMNS_AT_ONCE, Plan
from tcsched._kernels.templates.flash_tcgen05.softmax import LazySoftmax
from tcsched._kernels.templates.flash_tcgen05.tensor_memory import ConsumerMemory
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import all_of
from tcsched._kernels.templates.tirx.pipeline import PipelineState
from tcsched._kernels.templates.tirx.ptx import floats, mbarrier, tcgen05, threads
from tcsched._tvm.aliases import PrimExpr

_ROW_TILES = WARP // MMA_M


class Consumer:
    """A warp can reach only its own 32 lanes of tensor memory. It reads them as two of mma.sync's rows of tiles."""

    def __init__(self, block: SpecializedBlock[Plan], allocation: PrimExpr) -> None:
        self.kernel, self.block, self.plan = block.kernel, block, block.plan
        lanes = self.kernel.let("warp_lanes", allocation + tcgen05.offset_of(block.warp % WARPGROUP_WARPS * WARP, 0))
        self._memory = ConsumerMemory.of(block, lanes, self.kernel.let("consumer", block.warp // WARPGROUP_WARPS))
        self._scores = PipelineState(self._memory.scores, is_producer=False)
        self._output_parity = self.kernel.variable("output_parity", 0)

    def attend(self, info: BlockInfo) -> None:
        kernel, self._rows = self.kernel, ConsumerRows(info, self.plan, LazySoftmax)
        self._has_output = kernel.variable("has_output", 0)
        with self.block.each_run(info, self._rows.maxima) as keys:
            for first, end, at_edge in keys.spans:
                with kernel.loop("key_tile", kernel.let("trips", end - first)) as trip:
                    self._take_tile(first + trip, at_edge, follows_another=first + trip > keys.first)
            self._await_output()
        for row_tile in range(_ROW_TILES):
            output = Accumulator(kernel, "float32", 1, self.plan.workload.value_dim)
            with kernel.when(self._has_output != 0):
                tcgen05.start_loading_tiles(kernel, _row_tile(self._memory.output, row_tile), output.registers)
                tcgen05.wait_for_load(kernel, output.registers)
            self._rows.write(output, row_tile)

    def _take_tile(self, tile: PrimExpr, at_edge: bool, follows_another: PrimExpr) -> None:
        kernel, state, softmax = self.kernel, self._scores, self._rows.softmax
        mask = self._rows.request_mask(tile, at_edge)
        state.wait()
        tcgen05.fence_after_waiting(kernel)
        address = kernel.let("scores", state.data)
        scores = self._load(address, self.plan.block_n)
        rows = self._rows.masked(scores, mask)

        greatest = {down: softmax[down].greatest(row) for down, row in rows.items()}
        outgrown = [softmax[down].is_outgrown_by(value) for down, value in greatest.items()]
        rescales = kernel.let("rescales", threads.in_any_lane(kernel, functools.reduce(tirx.Or, outgrown)))
        decays = dict(zip(rows, kernel.registers("decay", len(rows), "float32"), strict=True))
        with kernel.when(rescales):
            for down, decay in decays.items():
                kernel.assign(decay, softmax[down].raise_to(greatest[down]))

        for down, row in rows.items():
            softmax[down].exponentiate(row)
        for row_tile, registers in enumerate(scores.rows):
            tcgen05.start_storing_halves(kernel, _row_tile(address, row_tile), floats.to_halves(kernel, registers))
        # With one stage, the scores came after the last second matmul. With two, that one may still be running.
        if self.plan.score_stages > 1:
            with kernel.when(follows_another):
                self._await_output()
        with kernel.when(all_of(rescales, self._has_output != 0)):
            self._rescale(decays)
        tcgen05.wait_for_stores(kernel)
        tcgen05.fence_before_arriving(kernel)
        mbarrier.arrive(kernel, state.done, True)
        state.advance()
        kernel.assign(self._has_output, 1)

    def _rescale(self, decays: dict[int, PrimExpr]) -> None:
        """It is so rare after a row's first tiles that it needs no warps of its own."""
        kernel = self.kernel
        with kernel.loop("columns", ceil_div(self.plan.workload.value_dim, OUTPUT_COLUMNS_AT_ONCE)) as trip:
            address = kernel.let("output", self._memory.output + trip * OUTPUT_COLUMNS_AT_ONCE)
            output = self._load(address, OUTPUT_COLUMNS_AT_ONCE)
            for down, row in by_row(output).items():
                self._rows.softmax[down].rescale(row, decays[down])
            for row_tile, registers in enumerate(output.rows):
                tcgen05.start_storing_tiles(kernel, _row_tile(address, row_tile), registers)

    def _load(self, address: PrimExpr, columns: int) -> Accumulator:
        loaded = Accumulator(self.kernel, "float32", _ROW_TILES, columns)
        for row_tile, registers in enumerate(loaded.rows):
            tcgen05.start_loading_tiles(self.kernel, _row_tile(address, row_tile), registers)
        tcgen05.wait_for_load(self.kernel, loaded.registers)
        return loaded

    def _await_output(self) -> None:
        mbarrier.wait_and_flip(self.kernel, self._memory.output_done, self._output_parity)
        tcgen05.fence_after_waiting(self.kernel)


def _row_tile(address: PrimExpr, index: int) -> PrimExpr:
    return address + tcgen05.offset_of(index * MMA_M, 0)
