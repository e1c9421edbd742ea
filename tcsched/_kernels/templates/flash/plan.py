"""What a config makes of an attention workload: its shared memory and its registers."""

import math
from dataclasses import dataclass

from tcsched._base.dtypes import itemsize
from tcsched._cuda.gpus import MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM, WARP
from tcsched._kernels.hardware import MMA_M, QUAD
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._workloads.attention.workload import VECTOR

CHUNK_BYTES = 16  # of one cp.async, and of one line of an ldmatrix
_LOOP_REGISTERS, _ROW_TILE_REGISTERS, _EDGE_REGISTERS = 52, 8, 12


def line_bytes(width: int) -> int:
    """A line in shared memory is padded to an odd number of chunks, so that eight lines meet all 32 banks.

    Unlike an XOR swizzle, this suits any head size, and leaves every address a constant away from a thread's first.
    """
    return (width // VECTOR | 1) * CHUNK_BYTES


@dataclass(frozen=True)
class Plan(AttentionPlan):
    warps: int
    stages: int

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def row_tiles(self) -> int:
        """Of one warp, which has whole rows, so that the softmax needs no other warp."""
        return self.block_m // (MMA_M * self.warps)

    @property
    def mask_vector(self) -> int:
        """How many keys' mask a lane loads at once, if every row of the mask is aligned to that."""
        workload = self.workload
        if not workload.mask or "k" not in workload.mask_axes:
            return 1
        widest = min(CHUNK_BYTES // itemsize(workload.mask), self.block_n // QUAD)
        # An odd typical length says nothing of those that come at run time.
        return widest if self.checks_mask_alignment and workload.seq_kv % 2 else math.gcd(workload.seq_kv, widest)

    @property
    def checks_mask_alignment(self) -> bool:
        """Whether only a call tells if the mask's rows are aligned. The kernel then has a main loop for either case."""
        return "seq_kv" in self.workload.dynamic and bool(self.workload.mask) and "k" in self.workload.mask_axes

    @property
    def k_bytes(self) -> int:
        return self.block_n * line_bytes(self.workload.head_dim)

    @property
    def stage_bytes(self) -> int:
        return self.k_bytes + self.block_n * line_bytes(self.workload.value_dim)

    @property
    def q_start(self) -> int:
        """If Q moves on to registers, it borrows the buffer that is filled last."""
        if not self.holds_q:
            return self.stages * self.stage_bytes
        return (self.stages - 1) * self.stage_bytes or self.k_bytes

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.q_start + self.block_m * line_bytes(self.workload.head_dim))

    @property
    def register_budget(self) -> int:
        return min(MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM // self.threads)

    @property
    def accumulator_registers(self) -> int:
        """Of the output and of the scores."""
        return self.row_tiles * (self.workload.value_dim + self.block_n) // 2

    @property
    def mask_registers(self) -> int:
        """For a tile of keys. The values of a vector of bools or of float16 share registers."""
        dtypes = [tensor.dtype for tensor in self.workload.masks]
        if not self.has_mask_rows:
            return len(dtypes) * self.block_n // 4
        is_packed = [self.mask_vector > 1 and not self.checks_mask_alignment and dtype != "float32" for dtype in dtypes]
        return sum(self.row_tiles * self.block_n // (4 if packed else 2) for packed in is_packed)

    @property
    def row_registers(self) -> int:
        """What a thread keeps of its rows, Q aside."""
        edges = (self.workload.is_banded or bool(self.workload.key_bounds)) + self.has_first_keys
        indices = self.row_tiles * _ROW_TILE_REGISTERS + edges * _EDGE_REGISTERS
        return self.accumulator_registers + self.mask_registers + indices

    @property
    def least_registers(self) -> int:
        """About how many a thread needs. It keeps configs that would spill out of the space."""
        return self.row_registers + _LOOP_REGISTERS

    @property
    def q_registers(self) -> int:
        return self.row_tiles * self.workload.head_dim // 4

    @property
    def holds_q(self) -> bool:
        """Whether Q's fragments stay in registers, or are read again for each tile of keys."""
        return self.least_registers + self.q_registers <= self.register_budget
