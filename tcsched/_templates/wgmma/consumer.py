"""A consumer warpgroup: it multiplies its rows of the tile straight from shared memory."""

from tcsched._gpus import WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.copies import copy_kind
from tcsched._templates.gemm.fragments import MMA_K_BYTES
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import Accumulator
from tcsched._templates.tirx.builder import KernelBuilder, all_of, typed, unsigned
from tcsched._templates.tirx.tiles import Tile
from tcsched._templates.wgmma.pipeline import Pipeline, PipelineState, fence_async_proxy
from tcsched._templates.wgmma.plan import LINE_BYTES, SWIZZLE_ALIGNMENT, WGMMA_M, consumers, gathers
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.views import GemmView

_TYPES_BY_ACCUMULATOR = {"float32": "k16.f32.f16.f16", "float16": "k16.f16.f16.f16", "int32": "k32.s32.s8.s8"}
_DESCRIPTOR_UNIT = 16  # a descriptor counts addresses and strides in these bytes
_SWIZZLE_128_BYTES = 1 << 30


class Consumer:
    def __init__(
        self, kernel: KernelBuilder, view: GemmView, config: Config, pipeline: Pipeline, index: PrimExpr
    ) -> None:
        self.kernel, self.view, self.config, self.pipeline = kernel, view, config, pipeline
        self.rows = config["block_m"] // consumers(config)
        self.first_row = kernel.let("first_row", index * self.rows)
        self._k_major = [copy_kind(access, role).k_major for access, role in view.operands]
        self._state = PipelineState(pipeline, first_pass_waits=True)

    def multiply(self, tile: Tile) -> Accumulator:
        """The result's row tiles are this warp's 16 rows of each 64 that the warpgroup has."""
        kernel, state = self.kernel, self._state
        accumulator = Accumulator(kernel, self.view.workload.accumulate, self.rows // WGMMA_M, self.config["block_n"])
        # Naming the accumulator keeps the compiler from moving its uses across these instructions.
        in_flight = ptx.Written([register for row in accumulator.rows for register in row], also_read=True)
        previous = kernel.variable("previous_stage", 0)
        with kernel.loop("k_tile", tile.k_tiles) as k_tile:
            state.wait(self.pipeline.full(state.stage))
            if gathers(self.view):
                fence_async_proxy(kernel)
            ptx.instruction(kernel, "wgmma.fence.sync.aligned;", d=in_flight)
            self._multiply_stage(accumulator, kernel.let("stage_data", self.pipeline.data(state.stage)))
            ptx.instruction(kernel, "wgmma.commit_group.sync.aligned;")
            # This stage stays in flight, so the tensor cores never wait for the loop; the one before is done.
            ptx.instruction(kernel, "wgmma.wait_group.sync.aligned 1;")
            self._release(previous, k_tile > 0)
            kernel.assign(previous, state.stage)
            state.advance()
        ptx.instruction(kernel, "wgmma.wait_group.sync.aligned 0;", d=in_flight)
        self._release(previous, True)
        return accumulator

    def _multiply_stage(self, accumulator: Accumulator, stage: PrimExpr) -> None:
        accumulate = self.view.workload.accumulate
        text = f"wgmma.mma_async.sync.aligned.m64n{self.config['block_n']}{_TYPES_BY_ACCUMULATOR[accumulate]} "
        text += "{d}, {a}, {b}, {add}"
        if accumulate != "int32":
            text += ", 1, 1, {}, {}".format(*(int(not k_major) for k_major in self._k_major))
        a = self.kernel.let("a_start", _in_units(stage + self.first_row * LINE_BYTES))
        b = self.kernel.let("b_start", _in_units(stage + self.config["block_m"] * LINE_BYTES))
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
        """The matrix descriptor of one K step. Groups of eight lines follow each other in either layout.

        With K contiguous, a step moves along the lines. Otherwise it moves down them, and the leading offset is the
        distance between the boxes that TMA wrote.
        """
        offset += step * (MMA_K_BYTES if k_major else MMA_K_BYTES // self.view.a.itemsize * LINE_BYTES)
        leading = _DESCRIPTOR_UNIT if k_major else self.config["block_k"] * LINE_BYTES
        low = unsigned(start + (offset // _DESCRIPTOR_UNIT + (leading // _DESCRIPTOR_UNIT << 16)))
        high = SWIZZLE_ALIGNMENT // _DESCRIPTOR_UNIT | _SWIZZLE_128_BYTES
        return low.astype("uint64") | typed(high << 32, "uint64")

    def _release(self, stage: PrimExpr, condition: PrimExpr) -> None:
        text = "@{arrives} mbarrier.arrive.shared::cta.b64 _, [{empty}];"
        arrives = all_of(self.kernel.thread % WARP == 0, condition)
        ptx.instruction(self.kernel, text, arrives=arrives, empty=self.pipeline.empty(stage))


def _in_units(address: PrimExpr) -> PrimExpr:
    return (address & 0x3FFFF) // _DESCRIPTOR_UNIT
