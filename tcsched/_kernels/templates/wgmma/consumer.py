"""A consumer warpgroup: it multiplies its rows of a tile straight from shared memory."""

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import WGMMA_M
from tcsched._kernels.templates.gemm.grid import k_tiles_per_split
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import all_of
from tcsched._kernels.templates.tirx.pipeline import PipelineState
from tcsched._kernels.templates.tirx.ptx import cluster, mbarrier, memory, wgmma
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._kernels.templates.warp_specialized.block import PersistentBlock
from tcsched._kernels.templates.warp_specialized.plan import gathers
from tcsched._kernels.templates.wgmma.plan import consumer_rows, is_pingpong
from tcsched._tvm.aliases import PrimExpr


class Consumer:
    """Cooperative consumers share each tile's rows, and ping-pong ones take alternate tiles.

    Each of the latter has an order barrier, which completes when the other has issued its last MMA.
    """

    def __init__(self, block: PersistentBlock, index: PrimExpr) -> None:
        kernel, config = block.kernel, block.config
        self.kernel, self.block, self._index, self._pingpong = kernel, block, index, is_pingpong(config)
        self._order_barriers = block.shared + block.layout.own_barriers
        self.first_row = 0 if self._pingpong else kernel.let("first_row", index * consumer_rows(config))
        self.first_tile = index if self._pingpong else 0
        self._is_leader = kernel.thread % WARP == 0
        if block.cluster > 1:  # every block's producer writes into the stage, so a lane tells each of them
            lane = kernel.thread % WARP
            self._releases, self._peer = lane < block.cluster, block.pipeline.in_block(lane % block.cluster)
        self._state = PipelineState(block.pipeline, is_producer=False)
        if self._pingpong:
            self._order_parity = kernel.variable("order_parity", 1 - index)  # the first consumer starts at once
            with kernel.when(index == 1):
                self._skip_a_tile()

    def multiply(self, tile: Tile) -> Accumulator:
        """The result's row tiles are this warp's 16 rows of each 64 that the warpgroup has."""
        kernel, block, state = self.kernel, self.block, self._state
        row_tiles = consumer_rows(block.config) // WGMMA_M
        accumulator = Accumulator(kernel, block.view.workload.accumulate, row_tiles, block.b.extent)
        previous = kernel.variable("previous_stage", 0)
        if self._pingpong:
            # A parity tells only two phases apart, so before its turn a consumer may not even wait for a stage.
            mbarrier.wait_and_flip(kernel, mbarrier.nth(self._order_barriers, self._index), self._order_parity)
        with kernel.loop("k_tile", tile.k_tiles) as k_tile:
            state.wait()
            if gathers(block.view):
                memory.fence_async_proxy(kernel)
            wgmma.fence(kernel, accumulator.registers)
            self._multiply_stage(accumulator, kernel.let("stage_data", state.data))
            wgmma.commit(kernel)
            # This stage stays in flight, so the tensor cores never wait for the loop; the one before is done.
            wgmma.wait(kernel, still_pending=1)
            self._release(previous, k_tile > 0)
            kernel.assign(previous, state.stage)
            state.advance()
        if self._pingpong:
            mbarrier.arrive(kernel, mbarrier.nth(self._order_barriers, 1 - self._index), self._is_leader)
            self._skip_a_tile()
        wgmma.wait(kernel, still_pending=0, registers=accumulator.registers)
        self._release(previous)
        return accumulator

    def _release(self, stage: PrimExpr, condition: PrimExpr = True) -> None:
        if self.block.cluster > 1:
            cluster.arrive(self.kernel, self._peer.empty(stage), all_of(self._releases, condition))
        else:
            mbarrier.arrive(self.kernel, self.block.pipeline.empty(stage), all_of(self._is_leader, condition))

    def _skip_a_tile(self) -> None:
        self._state.advance(self.kernel.size(k_tiles_per_split(self.block.view, self.block.config)))

    def _multiply_stage(self, accumulator: Accumulator, stage: PrimExpr) -> None:
        a, b = self.block.a.descriptor(self.kernel, stage, self.first_row), self.block.b.descriptor(self.kernel, stage)
        for step in a.tile.k_steps:
            for index, row in enumerate(accumulator.rows):
                wgmma.multiply(self.kernel, accumulator.dtype, row, a.at(step, index * WGMMA_M), b.at(step))
