"""The mbarrier pipeline, through which the producer hands stages of shared memory to the consumers."""

from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, select
from tcsched._templates.warp_specialized.plan import BARRIER_BYTES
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

    def initialize(self, writers: int, readers: int) -> None:
        """One thread calls this, and then `fence_async_proxy`. A barrier of the block must follow."""
        for stage in range(self.stages):
            initialize_barrier(self.kernel, self.full(stage), writers)
            initialize_barrier(self.kernel, self.empty(stage), readers)


class PipelineState:
    """One side's stage and phase. It carries on from one tile to the next, so loads run ahead of the epilogue."""

    def __init__(self, pipeline: Pipeline, *, first_pass_waits: bool) -> None:
        self.kernel, self._stages = pipeline.kernel, pipeline.stages
        self.stage = self.kernel.variable("stage", 0)
        # A new barrier counts its phase before the first, of parity 1, as complete.
        self._parity = self.kernel.variable("parity", 0 if first_pass_waits else 1)

    def wait(self, barrier: PrimExpr) -> None:
        wait_for_phase(self.kernel, barrier, self._parity)

    def advance(self, count: int = 1) -> None:
        passes, count = divmod(count, self._stages)
        wraps = self.kernel.let("wraps", self.stage >= self._stages - count)
        self.kernel.assign(
            self.stage, select(wraps, 0 if count == 1 else self.stage + (count - self._stages), self.stage + count)
        )
        self.kernel.assign(self._parity, self._parity ^ select(wraps, 1 - passes % 2, passes % 2))


def initialize_barrier(kernel: KernelBuilder, barrier: PrimExpr, arrivals: int) -> None:
    ptx.instruction(kernel, "mbarrier.init.shared::cta.b64 [{barrier}], {count};", barrier=barrier, count=arrivals)


def arrive(kernel: KernelBuilder, barrier: PrimExpr, condition: PrimExpr) -> None:
    text = "@{arrives} mbarrier.arrive.shared::cta.b64 _, [{barrier}];"
    ptx.instruction(kernel, text, arrives=condition, barrier=barrier)


def arrive_expecting(kernel: KernelBuilder, barrier: PrimExpr, nbytes: int) -> None:
    """The phase then lasts until TMA has delivered this many bytes."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{barrier}], {nbytes};"
    ptx.instruction(kernel, text, barrier=barrier, nbytes=nbytes)


def wait_for_phase(kernel: KernelBuilder, barrier: PrimExpr, parity: PrimExpr) -> None:
    text = (
        ".reg .pred ready; WAIT: mbarrier.try_wait.parity.shared::cta.b64 ready, [{barrier}], {parity}; "
        "@!ready bra WAIT;"
    )
    ptx.instruction(kernel, text, barrier=barrier, parity=parity)


def fence_async_proxy(kernel: KernelBuilder) -> None:
    """TMA and wgmma see ordinary writes to shared memory only through this fence."""
    ptx.instruction(kernel, "fence.proxy.async.shared::cta;")
