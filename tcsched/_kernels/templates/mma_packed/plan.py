"""What a stage holds of the packed weights and their scales, and which of them a lane multiplies."""

import functools
import math
from dataclasses import dataclass

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import ceil_div, round_up
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import BANKS_BYTES, MMA_M, QUAD, ROWS_AT_ONCE, STEP_K, WORD_BYTES
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.packed import SMALLEST_BLOCK, PackedDense
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import TensorSpec

# An MMA sums over K in any order, as long as both operands agree. So a lane takes a run of neighbouring weights, which
# share a scale and which one instruction loads, and it reads A in that order too.
LANE_K = SMALLEST_BLOCK
QUAD_K = QUAD * LANE_K
STEPS_IN_RUN = LANE_K // STEP_K


@dataclass(frozen=True)
class BlockValues:
    """One row's scales, zero points or offsets for one K tile, as a line of shared memory.

    cp.async copies aligned words, so a line holds the whole words around the values.
    """

    tensor: TensorSpec
    bits: int  # of one value
    count: int

    @property
    def is_float(self) -> bool:
        return self.tensor.dtype != "uint8"

    @property
    def row_bytes(self) -> int:
        return self.tensor.shape_at({})[1] * itemsize(self.tensor.dtype)

    @property
    def used_bytes(self) -> int:
        return ceil_div(self.count * self.bits, 8)

    @property
    def alignment(self) -> int:
        """Of the first value's byte, in every row and K tile."""
        return math.gcd(self.row_bytes, self.used_bytes, VECTOR_BYTES)

    @property
    def vector_bytes(self) -> int:
        return max(self.alignment, WORD_BYTES)

    @property
    def line_bytes(self) -> int:
        return round_up(self.used_bytes + self.vector_bytes - self.alignment, WORD_BYTES)

    @property
    def vectors(self) -> int:
        """In a line."""
        return self.line_bytes // self.vector_bytes

    def stage_bytes(self, block_n: int) -> int:
        return round_up(block_n * self.line_bytes, BANKS_BYTES)


def packed_workload(view: GemmView) -> PackedDense:
    assert isinstance(view.workload, PackedDense)
    return view.workload


@functools.lru_cache(maxsize=1024)
def block_values(workload: PackedDense, block_k: int) -> tuple[BlockValues, ...]:
    """For each weight tensor after `w`."""
    count = max(1, block_k // workload.block) if workload.blocks > 1 else 1
    return tuple(
        BlockValues(tensor, workload.bits if tensor.dtype == "uint8" else 8 * itemsize(tensor.dtype), count)
        for tensor in workload.weight_tensors[1:]
    )


def packed_bytes(workload: PackedDense, weights: int) -> int:
    return weights * workload.bits // 8


def weight_stage_bytes(workload: PackedDense, block_n: int, block_k: int) -> int:
    values = sum(each.stage_bytes(block_n) for each in block_values(workload, block_k))
    return block_n * packed_bytes(workload, block_k) + values


def loaded_rows(view: GemmView, config: Config) -> int:
    """Of a warp's rows of A. Those that no call has are not loaded."""
    warp_m, extent = config["block_m"] // config["warps_m"], view.extent(Role.ROW)
    return min(warp_m, extent) if isinstance(extent, int) else warp_m


def pairs_a_once(view: GemmView, config: Config) -> bool:
    """Whether the threads that copy A leave it in the stage as fragments. Otherwise each warp pairs it for itself.

    A fragment has two rows that lie eight apart, so one thread must have copied a whole vector of both.
    """
    norm, warps = view.workload.norm, config["warps_n"]
    has_whole_vectors = packed_workload(view).k % STEP_K == 0 and not (norm and norm.float32_x)
    has_both_rows = config["block_m"] == MMA_M and loaded_rows(view, config) > ROWS_AT_ONCE
    rows_of_a_pass = WARP * warps * STEP_K // config["block_k"]
    return warps > 1 and has_whole_vectors and has_both_rows and rows_of_a_pass <= ROWS_AT_ONCE


def masks_weights(workload: PackedDense) -> bool:
    """Past K's end A is zero, but a weight could widen to an infinity, and their product is NaN.

    Whole blocks there get a scale of zero from the copy. If K ends inside a lane's run, each weight needs a mask.
    """
    return workload.k % LANE_K != 0


def masks_values(workload: PackedDense, block_k: int) -> bool:
    """Whether K ends between two runs that share a scale in a K tile. The later one then takes a scale of zero."""
    return workload.k % _k_of_a_value(workload, block_k) != 0 and not masks_weights(workload)


def runs_per_value(workload: PackedDense, block_k: int) -> int:
    """How many of a lane's runs in a K tile share one load of a scale."""
    return max(1, _k_of_a_value(workload, block_k) // QUAD_K)


def _k_of_a_value(workload: PackedDense, block_k: int) -> int:
    return min(workload.block, block_k) if workload.blocks > 1 else block_k
