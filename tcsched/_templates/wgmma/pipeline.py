"""The pipeline of stages between the producer and the consumers, and the mbarriers that guard it."""

from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, select
from tcsched._templates.wgmma.plan import BARRIER_BYTES, WARPGROUP
from tcsched._tvm.aliases import PrimExpr


class Pipeline:
    """Each stage has two barriers: `full` completes when its data has landed, and `empty` when it has been read."""

    def __init__(
        self, kernel: KernelBuilder, data: PrimExpr, barriers: PrimExpr, stages: int, stage_bytes: int
    ) -> None:
        self.kernel, self.stages = kernel, stages
        self._data, self._barriers, self._stage_bytes = data, barriers, stage_bytes

    def data(self, stage: PrimExpr) -> PrimExpr:
        return self._data + stage * self._stage_bytes

    def full(self, stage: PrimExpr) -> PrimExpr:
        return self._barriers + stage * BARRIER_BYTES

    def empty(self, stage: PrimExpr) -> PrimExpr:
        return self._barriers + (self.stages + stage) * BARRIER_BYTES

    def set_up(self, writers: int, readers: int) -> None:
        """Every thread of the block calls this. A consumer does the work, as it has nothing else to do yet."""
        with self.kernel.when(self.kernel.thread == WARPGROUP):
            for stage in range(self.stages):
                for barrier, count in ((self.full(stage), writers), (self.empty(stage), readers)):
                    text = "mbarrier.init.shared::cta.b64 [{barrier}], {count};"
                    ptx.instruction(self.kernel, text, barrier=barrier, count=count)
            fence_async_proxy(self.kernel)  # TMA will signal these barriers
        ptx.block_barrier(self.kernel)


class PipelineState:
    """One side's stage and phase. It carries on from one tile to the next, so loads run ahead of the epilogue."""

    def __init__(self, pipeline: Pipeline, *, first_pass_waits: bool) -> None:
        self.kernel, self._stages = pipeline.kernel, pipeline.stages
        self.stage = self.kernel.variable("stage", 0)
        # A new barrier counts its phase before the first, of parity 1, as complete.
        self._parity = self.kernel.variable("parity", 0 if first_pass_waits else 1)

    def wait(self, barrier: PrimExpr) -> None:
        text = (
            ".reg .pred ready; WAIT: mbarrier.try_wait.parity.shared::cta.b64 ready, [{barrier}], {parity}; "
            "@!ready bra WAIT;"
        )
        ptx.instruction(self.kernel, text, barrier=barrier, parity=self._parity)

    def advance(self) -> None:
        wraps = self.kernel.let("wraps", self.stage == self._stages - 1)
        self.kernel.assign(self.stage, select(wraps, 0, self.stage + 1))
        self.kernel.assign(self._parity, self._parity ^ select(wraps, 1, 0))


def fence_async_proxy(kernel: KernelBuilder) -> None:
    """TMA and wgmma see ordinary writes to shared memory only through this fence."""
    ptx.instruction(kernel, "fence.proxy.async.shared::cta;")
