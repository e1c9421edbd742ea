"""The producer warpgroup: it fills stages by TMA, and gathers a convolution's windows by cp.async."""

from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.copies import plan_copy
from tcsched._templates.gemm.tma import tma_layout
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, total
from tcsched._templates.tirx.operand_copy import OperandCopy
from tcsched._templates.tirx.tiles import Tile
from tcsched._templates.warp_specialized.pipeline import Pipeline, PipelineState, arrive_expecting
from tcsched._templates.warp_specialized.plan import LINE_BYTES, WARPGROUP, gathers
from tcsched._templates.warp_specialized.tma import TmaTensor
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.views import GemmView


class _TmaLoad:
    """An operand's tile: one box if K is contiguous, and otherwise a box for each line's width of rows or columns."""

    def __init__(self, kernel: KernelBuilder, operand: tuple[Access, Role], extent: int, block_k: int, at: int) -> None:
        access, self.role = operand
        self.block_k, self.at = block_k, at
        layout = tma_layout(access, (Role.REDUCTION, self.role))
        k_major = layout.inner == Role.REDUCTION
        self.tensor = TmaTensor(kernel, layout, LINE_BYTES, extent if k_major else block_k)
        self.box_starts = range(0, extent, extent if k_major else LINE_BYTES // access.itemsize)
        self.nbytes = extent * LINE_BYTES

    def request(self, tile: Tile, k_tile: PrimExpr, stage: PrimExpr, barrier: PrimExpr) -> None:
        k = total([tile.k_start, k_tile * self.block_k])
        for start in self.box_starts:
            indices = {Role.BATCH: tile.batch, self.role: tile.start(self.role) + start, Role.REDUCTION: k}
            self.tensor.load(indices, stage + (self.at + start * LINE_BYTES), barrier)


class Producer:
    """Its threads are the block's first. If TMA moves both operands, one of them does all the work."""

    def __init__(self, kernel: KernelBuilder, view: GemmView, config: Config, pipeline: Pipeline) -> None:
        self.kernel, self.view, self.config, self.pipeline = kernel, view, config, pipeline
        self.threads = WARPGROUP if gathers(view) else 1
        self.arrivals = 1 + (WARPGROUP if gathers(view) else 0)
        a, b = view.operands
        self._loads = [_TmaLoad(kernel, b, config["block_n"], config["block_k"], config["block_m"] * LINE_BYTES)]
        if not gathers(view):
            self._loads.insert(0, _TmaLoad(kernel, a, config["block_m"], config["block_k"], 0))
        self._state = PipelineState(pipeline, first_pass_waits=False)

    def prefetch_maps(self) -> None:
        for load in self._loads:
            load.tensor.prefetch_map()

    def fill(self, tile: Tile) -> None:
        kernel, pipeline, state = self.kernel, self.pipeline, self._state
        gather = self._gather(tile) if gathers(self.view) else None
        with kernel.loop("k_tile", tile.k_tiles) as k_tile:
            state.wait(pipeline.empty(state.stage))
            stage, full = (
                kernel.let("stage_data", pipeline.data(state.stage)),
                kernel.let("full", pipeline.full(state.stage)),
            )
            with kernel.when(kernel.thread == 0):
                arrive_expecting(kernel, full, sum(load.nbytes for load in self._loads))
                for load in self._loads:
                    load.request(tile, k_tile, stage, full)
            if gather:
                for request in gather.requests(stage, k_tile):
                    request()
                gather.advance()
                # Arrives when this thread's copies have landed, while the thread goes on to the next stage.
                ptx.instruction(kernel, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{full}];", full=full)
            state.advance()

    def drain(self) -> None:
        if gathers(self.view):
            ptx.instruction(self.kernel, "cp.async.wait_all;")

    def _gather(self, tile: Tile) -> OperandCopy:
        a = self.view.operands[0]
        plan = plan_copy(*a, self.config["block_m"], self.config["block_k"], WARPGROUP)
        return OperandCopy(self.kernel, self.view, a, plan, tile, self.kernel.thread)
