"""A consumer warpgroup: it multiplies its rows of a tile straight from shared memory."""

from tcsched._gpus import WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.copies import copy_kind
from tcsched._templates.gemm.fragments import MMA_K_BYTES
from tcsched._templates.gemm.grid import k_tiles_per_split
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import Accumulator
from tcsched._templates.tirx.builder import KernelBuilder, all_of, typed
from tcsched._templates.tirx.tiles import Tile
from tcsched._templates.warp_specialized.block import DESCRIPTOR_UNIT, descriptor_low_word, descriptor_start
from tcsched._templates.warp_specialized.pipeline import (
    Pipeline,
    PipelineState,
    arrive,
    fence_async_proxy,
    wait_for_phase,
)
from tcsched._templates.warp_specialized.plan import BARRIER_BYTES, LINE_BYTES, SWIZZLE_ALIGNMENT, gathers
from tcsched._templates.wgmma.plan import WGMMA_M, consumer_rows, is_pingpong
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.views import GemmView

_TYPES_BY_ACCUMULATOR = {"float32": "k16.f32.f16.f16", "float16": "k16.f16.f16.f16", "int32": "k32.s32.s8.s8"}
_SWIZZLE_128_BYTES = 1 << 30


class Consumer:
    """Cooperative consumers share each tile's rows, and ping-pong ones take alternate tiles.

    Each of the latter has an mbarrier at `order_barriers`, which completes when the other has issued its last MMA.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        config: Config,
        pipeline: Pipeline,
        index: PrimExpr,
        order_barriers: PrimExpr,
    ) -> None:
        self.kernel, self.view, self.config, self.pipeline = kernel, view, config, pipeline
        self._index, self._order_barriers, self._pingpong = index, order_barriers, is_pingpong(config)
        self.first_row = 0 if self._pingpong else kernel.let("first_row", index * consumer_rows(config))
        self.first_tile = index if self._pingpong else 0
        self._k_major = [copy_kind(access, role).k_major for access, role in view.operands]
        self._is_leader = kernel.thread % WARP == 0
        self._state = PipelineState(pipeline, first_pass_waits=True)
        if self._pingpong:
            self._order_parity = kernel.variable("order_parity", 1 - index)  # the first consumer starts at once
            with kernel.when(index == 1):
                self._skip_a_tile()

    def multiply(self, tile: Tile) -> Accumulator:
        """The result's row tiles are this warp's 16 rows of each 64 that the warpgroup has."""
        kernel, state, row_tiles = self.kernel, self._state, consumer_rows(self.config) // WGMMA_M
        accumulator = Accumulator(kernel, self.view.workload.accumulate, row_tiles, self.config["block_n"])
        # Naming the accumulator keeps the compiler from moving its uses across these instructions.
        in_flight = ptx.Written([register for row in accumulator.rows for register in row], also_read=True)
        previous = kernel.variable("previous_stage", 0)
        if self._pingpong:
            # A parity tells only two phases apart, so before its turn a consumer may not even wait for a stage.
            wait_for_phase(kernel, self._order_barriers + self._index * BARRIER_BYTES, self._order_parity)
            kernel.assign(self._order_parity, self._order_parity ^ 1)
        with kernel.loop("k_tile", tile.k_tiles) as k_tile:
            state.wait(self.pipeline.full(state.stage))
            if gathers(self.view):
                fence_async_proxy(kernel)
            ptx.instruction(kernel, "wgmma.fence.sync.aligned;", d=in_flight)
            self._multiply_stage(accumulator, kernel.let("stage_data", self.pipeline.data(state.stage)))
            ptx.instruction(kernel, "wgmma.commit_group.sync.aligned;")
            # This stage stays in flight, so the tensor cores never wait for the loop; the one before is done.
            ptx.instruction(kernel, "wgmma.wait_group.sync.aligned 1;")
            arrive(kernel, self.pipeline.empty(previous), all_of(self._is_leader, k_tile > 0))
            kernel.assign(previous, state.stage)
            state.advance()
        if self._pingpong:
            arrive(kernel, self._order_barriers + (1 - self._index) * BARRIER_BYTES, self._is_leader)
            self._skip_a_tile()
        ptx.instruction(kernel, "wgmma.wait_group.sync.aligned 0;", d=in_flight)
        arrive(kernel, self.pipeline.empty(previous), self._is_leader)
        return accumulator

    def _skip_a_tile(self) -> None:
        self._state.advance(k_tiles_per_split(self.view, self.config))

    def _multiply_stage(self, accumulator: Accumulator, stage: PrimExpr) -> None:
        accumulate = self.view.workload.accumulate
        text = f"wgmma.mma_async.sync.aligned.m64n{self.config['block_n']}{_TYPES_BY_ACCUMULATOR[accumulate]} "
        text += "{d}, {a}, {b}, {add}"
        if accumulate != "int32":
            text += ", 1, 1, {}, {}".format(*(int(not k_major) for k_major in self._k_major))
        a = self.kernel.let("a_start", descriptor_start(stage + self.first_row * LINE_BYTES))
        b = self.kernel.let("b_start", descriptor_start(stage + self.config["block_m"] * LINE_BYTES))
        for step in range(LINE_BYTES // MMA_K_BYTES):
            for index, row in enumerate(accumulator.rows):
                ptx.instruction(
                    self.kernel,
                    text + ";",
                    d=ptx.Written(row, also_read=True),
                    a=self._descriptor(a, index * WGMMA_M * LINE_BYTES, step, self._k_major[0]),
                    b=self._descriptor(b, 0, step, self._k_major[1]),
                    add=typed(1, "bool"),
                )

    def _descriptor(self, start: PrimExpr, offset: int, step: int, k_major: bool) -> PrimExpr:
        """The matrix descriptor of one K step. Groups of eight lines follow each other in either layout."""
        low = descriptor_low_word(start, offset, step, k_major=k_major, itemsize=self.view.a.itemsize)
        high = SWIZZLE_ALIGNMENT // DESCRIPTOR_UNIT | _SWIZZLE_128_BYTES
        return low.astype("uint64") | typed(high << 32, "uint64")
