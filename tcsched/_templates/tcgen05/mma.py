"""The one thread that issues a block's MMAs, from stages in shared memory into accumulators in tensor memory."""

from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.fragments import MMA_K_BYTES
from tcsched._templates.tcgen05.plan import ACCUMULATORS, MMA_ROWS, is_k_major, row_starts
from tcsched._templates.tcgen05.tensor_memory import fence_after_waiting
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, typed
from tcsched._templates.tirx.tiles import Tile
from tcsched._templates.warp_specialized.block import DESCRIPTOR_UNIT, descriptor_low_word, descriptor_start
from tcsched._templates.warp_specialized.pipeline import Pipeline, PipelineState, fence_async_proxy
from tcsched._templates.warp_specialized.plan import LINE_BYTES, SWIZZLE_ALIGNMENT, gathers
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.views import GemmView

# A matrix descriptor's high word: the stride between groups of eight lines, Blackwell's format, the 128-byte swizzle.
DESCRIPTOR_HIGH_WORD = SWIZZLE_ALIGNMENT // DESCRIPTOR_UNIT | 1 << 14 | 2 << 29
# The instruction descriptor's codes.
_ACCUMULATOR_TYPES = {"float16": 0, "float32": 1, "int32": 2}
_KINDS_AND_OPERAND_TYPES = {"float16": ("f16", 0), "int8": ("i8", 1)}


def instruction_descriptor(view: GemmView, config: Config) -> int:
    """Dense, with nothing negated. Integers wrap, as in the other templates."""
    _, operand_type = _KINDS_AND_OPERAND_TYPES[view.a.tensor.dtype]
    a_transposed, b_transposed = (not is_k_major(*operand) for operand in view.operands)
    types = _ACCUMULATOR_TYPES[view.workload.accumulate] << 4 | operand_type << 7 | operand_type << 10
    return types | a_transposed << 15 | b_transposed << 16 | config["block_n"] // 8 << 17 | MMA_ROWS // 16 << 24


class MmaIssuer:
    """It consumes `stages` and produces `accumulators`. It never waits for an MMA: the MMAs signal the barriers."""

    def __init__(
        self, kernel: KernelBuilder, view: GemmView, config: Config, stages: Pipeline, accumulators: Pipeline
    ) -> None:
        self.kernel, self.view, self.config = kernel, view, config
        self._stages, self._accumulators = stages, accumulators
        self._stage = PipelineState(stages, first_pass_waits=True)
        self._accumulator = PipelineState(accumulators, first_pass_waits=False)

    def multiply(self, tile: Tile) -> None:
        kernel, stage, accumulator = self.kernel, self._stage, self._accumulator
        accumulator.wait(self._accumulators.empty(accumulator.stage))
        address = kernel.let("accumulator_address", self._accumulators.data(accumulator.stage))
        with kernel.loop("k_tile", tile.k_tiles) as k_tile:
            stage.wait(self._stages.full(stage.stage))
            if gathers(self.view):
                fence_async_proxy(kernel)
            fence_after_waiting(kernel)
            self._multiply_stage(address, kernel.let("stage_data", self._stages.data(stage.stage)), k_tile > 0)
            self._arrive_when_done(self._stages.empty(stage.stage))
            stage.advance()
        self._arrive_when_done(self._accumulators.full(accumulator.stage))
        accumulator.advance()

    def drain(self) -> None:
        """Wait until the epilogue has read the last tile's accumulator."""
        self._accumulator.advance(ACCUMULATORS - 1)
        self._accumulator.wait(self._accumulators.empty(self._accumulator.stage))

    def _multiply_stage(self, accumulator: PrimExpr, stage: PrimExpr, is_begun: PrimExpr) -> None:
        """A tile's first MMA overwrites the accumulator, so nothing has to clear it."""
        kind, _ = _KINDS_AND_OPERAND_TYPES[self.view.a.tensor.dtype]
        a = self.kernel.let("a_start", descriptor_start(stage))
        b = self.kernel.let("b_start", descriptor_start(stage + self.config["block_m"] * LINE_BYTES))
        for step in range(LINE_BYTES // MMA_K_BYTES):
            for index, top in enumerate(row_starts(self.config)):
                ptx.instruction(
                    self.kernel,
                    f"tcgen05.mma.cta_group::1.kind::{kind} [{{d}}], {{a}}, {{b}}, {{shape}}, {{add}};",
                    d=accumulator + index * self.config["block_n"],
                    a=self._descriptor(0, a, top * LINE_BYTES, step),
                    b=self._descriptor(1, b, 0, step),
                    shape=typed(instruction_descriptor(self.view, self.config), "uint32"),
                    add=typed(1, "bool") if step else is_begun,
                )

    def _descriptor(self, operand: int, start: PrimExpr, offset: int, step: int) -> PrimExpr:
        k_major = is_k_major(*self.view.operands[operand])
        low = descriptor_low_word(start, offset, step, k_major=k_major, itemsize=self.view.a.itemsize)
        return low.astype("uint64") | typed(DESCRIPTOR_HIGH_WORD << 32, "uint64")

    def _arrive_when_done(self, barrier: PrimExpr) -> None:
        text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{barrier}];"
        ptx.instruction(self.kernel, text, barrier=barrier)
