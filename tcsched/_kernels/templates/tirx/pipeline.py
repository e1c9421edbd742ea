"""Stages that are used in turn: by all of a block's warps together, or by a producer and its consumers."""

from dataclasses import dataclass, replace

from tcsched._kernels.templates.tirx.builder import KernelBuilder, divide, select
from tcsched._kernels.templates.tirx.ptx import cluster, mbarrier
from tcsched._tvm.aliases import PrimExpr


class StageRing:
    """The offsets of the stage that a trip reads, and of the one that it fills, which the trip before had read."""

    def __init__(self, kernel: KernelBuilder, stages: int, stage_bytes: int) -> None:
        self.kernel, self._stage_bytes, self._last = kernel, stage_bytes, (stages - 1) * stage_bytes
        self.reading, self.filling = kernel.variable("reading", 0), kernel.variable("filling", self._last)

    def restart(self) -> None:
        self.kernel.assign(self.reading, 0)
        self.kernel.assign(self.filling, self._last)

    def advance(self) -> None:
        self.kernel.assign(self.filling, self.reading)
        self.kernel.assign(self.reading, self.following)

    @property
    def following(self) -> PrimExpr:
        """The stage that the next trip reads."""
        return select(self.reading == self._last, 0, self.reading + self._stage_bytes)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Each stage has two mbarriers: `full` completes when its data has landed, and `empty` when it has been read."""

    kernel: KernelBuilder
    data: PrimExpr  # in shared memory or in tensor memory
    barriers: PrimExpr
    stages: int
    stage_size: int

    def in_block(self, rank: PrimExpr) -> "Pipeline":
        """With the barriers of the cluster's block of this rank, to arrive at them. Only its own threads can wait."""
        return replace(self, barriers=cluster.in_block(self.kernel, self.barriers, rank))

    def full(self, stage: PrimExpr) -> PrimExpr:
        return mbarrier.nth(self.barriers, stage)

    def empty(self, stage: PrimExpr) -> PrimExpr:
        return mbarrier.nth(self.barriers, self.stages + stage)

    def initialize(self, writers: int, readers: int) -> None:
        """One thread calls this, and then `fence_async_proxy`. A barrier of the block must follow."""
        for stage in range(self.stages):
            mbarrier.initialize(self.kernel, self.full(stage), writers)
            mbarrier.initialize(self.kernel, self.empty(stage), readers)


class PipelineState:
    """One side's stage and phase. It carries on from one tile to the next, so loads run ahead of the epilogue."""

    def __init__(self, pipeline: Pipeline, *, is_producer: bool) -> None:
        self.kernel, self._pipeline = pipeline.kernel, pipeline
        self._awaited, self._signalled = (
            (pipeline.empty, pipeline.full) if is_producer else (pipeline.full, pipeline.empty)
        )
        self.stage = self.kernel.variable("stage", 0)
        # A new barrier counts its phase before the first, of parity 1, as complete. So a producer starts at once.
        self._parity = self.kernel.variable("parity", int(is_producer))

    @property
    def data(self) -> PrimExpr:
        return self._pipeline.data + self.stage * self._pipeline.stage_size

    @property
    def done(self) -> PrimExpr:
        """The barrier at which this side hands the stage to the other."""
        return self._signalled(self.stage)

    def wait(self) -> None:
        """Until the other side has handed over the stage."""
        mbarrier.wait(self.kernel, self._awaited(self.stage), self._parity)

    def wait_for_all(self) -> None:
        """A producer's last step in a cluster: its block must outlive the other blocks' arrivals at its barriers."""
        with self.kernel.loop("last_stage", self._pipeline.stages):
            self.wait()
            self.advance()

    def advance(self, count: PrimExpr = 1) -> None:
        stages = self._pipeline.stages
        passes, count = divide(count, stages)
        wraps = self.kernel.let("wraps", self.stage >= stages - count)
        wrapped = 0 if isinstance(count, int) and count == 1 else self.stage + (count - stages)
        self.kernel.assign(self.stage, select(wraps, wrapped, self.stage + count))
        self.kernel.assign(self._parity, self._parity ^ select(wraps, 1 - passes % 2, passes % 2))
