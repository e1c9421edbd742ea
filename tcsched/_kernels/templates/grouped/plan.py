"""How a `grouped` block shares out its groups, and lays out its shared memory. It needs no TVM."""

import math
from dataclasses import dataclass

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import ceil_div, round_up
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import BANKS_BYTES, MMA_M, MMA_N, QUAD, WORD_BYTES
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.records import Workload

_LOOP_REGISTERS = 40


@dataclass(frozen=True)
class Plan:
    """A stage holds the windows of 16 output pixels: for each pixel and tap, a line of the block's input channels."""

    conv: Conv
    block_m: int
    block_groups: int
    warps: int
    stages: int

    @classmethod
    def of(cls, conv: Workload, config: Config) -> "Plan":
        assert isinstance(conv, Conv)
        return cls(conv, config["block_m"], config["block_groups"], config["warps"], config["stages"])

    @property
    def taps(self) -> int:
        return math.prod(self.conv.kernel)

    @property
    def group_bytes(self) -> int:
        """Of one pixel of the input."""
        return self.conv.ci // self.conv.groups * itemsize(self.conv.dtype)

    @property
    def group_columns(self) -> int:
        return self.conv.co // self.conv.groups

    @property
    def warp_groups(self) -> int:
        return self.block_groups // self.warps

    @property
    def warp_columns(self) -> int:
        return self.warp_groups * self.group_columns

    @property
    def issued_columns(self) -> int:
        """That a group's MMAs compute. Those beyond its own are dropped."""
        return max(self.group_columns, MMA_N)

    @property
    def line_bytes(self) -> int:
        return self.block_groups * self.group_bytes

    @property
    def vector_bytes(self) -> int:
        """What one load from a stage brings of a group. The lanes of a quad take a group's vectors in turn."""
        return min(self.group_bytes, VECTOR_BYTES)

    @property
    def vectors(self) -> int:
        """In one group's window."""
        return self.taps * self.group_bytes // self.vector_bytes

    @property
    def loads(self) -> int:
        """Of a lane, for one group's window."""
        return ceil_div(self.vectors, QUAD)

    @property
    def k_steps(self) -> int:
        """An MMA takes two words of a row from each lane."""
        return ceil_div(self.loads * self.vector_bytes, 2 * WORD_BYTES)

    @property
    def tap_pitch(self) -> int:
        """Padded, so that a quad's four vectors lie in different banks."""
        return self.line_bytes + max(self.group_bytes, VECTOR_BYTES)

    @property
    def row_pitch(self) -> int:
        """Padded, so that the next quad has the other half of the banks."""
        half = BANKS_BYTES // 2
        return round_up(self.taps * self.tap_pitch - half, BANKS_BYTES) + half

    @property
    def stage_bytes(self) -> int:
        return MMA_M * self.row_pitch

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def weight_registers(self) -> int:
        return self.warp_columns // MMA_N * self.k_steps * 2

    @property
    def registers(self) -> int:
        """About how many a thread needs."""
        accumulator = self.warp_groups * self.issued_columns * MMA_M // WARP
        epilogue = len(self.conv.inputs[2:]) * self.warp_columns * MMA_M // WARP
        return self.weight_registers + accumulator + epilogue + _LOOP_REGISTERS
