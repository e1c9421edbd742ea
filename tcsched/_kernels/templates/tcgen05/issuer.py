"""The one thread that issues a block's or a pair's MMAs, from shared memory into accumulators in tensor memory."""

from tcsched._kernels.templates.tcgen05.plan import ACCUMULATORS, row_starts
from tcsched._kernels.templates.tirx.builder import typed
from tcsched._kernels.templates.tirx.pipeline import Pipeline, PipelineState
from tcsched._kernels.templates.tirx.ptx import memory, tcgen05
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._kernels.templates.warp_specialized.block import PersistentBlock
from tcsched._kernels.templates.warp_specialized.plan import gathers
from tcsched._tvm.aliases import PrimExpr


class MmaIssuer:
    """It consumes the stages and produces `accumulators`. It never waits for an MMA: the MMAs signal the barriers."""

    def __init__(self, block: PersistentBlock, accumulators: Pipeline) -> None:
        self.kernel, self.block = block.kernel, block
        self._stage = PipelineState(block.pipeline, is_producer=False)
        self._accumulator = PipelineState(accumulators, is_producer=True)

    def multiply(self, tile: Tile) -> None:
        kernel, stage, accumulator = self.kernel, self._stage, self._accumulator
        accumulator.wait()
        address = kernel.let("accumulator_address", accumulator.data)
        with kernel.loop("k_tile", tile.k_tiles) as k_tile:
            stage.wait()
            if gathers(self.block.view):
                memory.fence_async_proxy(kernel)
            tcgen05.fence_after_waiting(kernel)
            self._multiply_stage(address, kernel.let("stage_data", stage.data), k_tile > 0)
            tcgen05.arrive_when_done(kernel, stage.done, self.block.cluster)
            stage.advance()
        tcgen05.arrive_when_done(kernel, accumulator.done, self.block.cluster)
        accumulator.advance()

    def drain(self) -> None:
        """Wait until the epilogue has read the last tile's accumulator."""
        if self.block.cluster > 1:
            self._accumulator.wait_for_all()
        else:
            self._accumulator.advance(ACCUMULATORS - 1)
            self._accumulator.wait()

    def _multiply_stage(self, accumulator: PrimExpr, stage: PrimExpr, is_begun: PrimExpr) -> None:
        """A tile's first MMA overwrites the accumulator, so nothing has to clear it."""
        kernel, block, accumulate = self.kernel, self.block, self.block.view.workload.accumulate
        a, b = block.a.descriptor(kernel, stage), block.b.descriptor(kernel, stage)
        for step in a.tile.k_steps:
            for index, top in enumerate(row_starts(block.config)):
                d, adds = accumulator + index * block.config["block_n"], typed(1, "bool") if step else is_begun
                tcgen05.multiply(kernel, accumulate, d, a.at(step, top), b.at(step), adds, block.cluster)
