"""How a `tcgen05` block shares out its warps, tensor memory and shared memory.

The producer warpgroup comes first, then the `warps_m` × `warps_n` epilogue warps, then the warp that issues the MMAs.
"""

from dataclasses import dataclass

from tcsched._gpus import GPUS, WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.copies import copy_kind
from tcsched._templates.warp_specialized.plan import (
    BARRIER_BYTES,
    FEWEST_STAGING_BUFFERS,
    LINE_BYTES,
    SWIZZLE_ALIGNMENT,
    WARPGROUP,
    Box,
    boxes_of,
    stage_bytes,
    staged_residual,
    stored_itemsize,
)
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.views import GemmView

MMA_ROWS = 128  # one for each lane of tensor memory
MAX_WIDTH = 256
TENSOR_MEMORY_COLUMNS = 512
ACCUMULATORS = 2  # the epilogue reads one while the MMAs fill the other
BUFFER_BYTES = WARP * LINE_BYTES
_FEWEST_COLUMNS = 32
_B200 = GPUS["b200"]


def epilogue_warps(config: Config) -> int:
    return config["warps_m"] * config["warps_n"]


def threads(config: Config) -> int:
    return WARPGROUP + WARP * (epilogue_warps(config) + 1)


def row_starts(config: Config) -> range:
    """Of the tile's MMAs. Their accumulators lie side by side in tensor memory."""
    return range(0, config["block_m"], MMA_ROWS)


def accumulator_columns(config: Config) -> int:
    return len(row_starts(config)) * config["block_n"]


def allocated_columns(config: Config) -> int:
    """Tensor memory is allocated in powers of two."""
    return max(_FEWEST_COLUMNS, 1 << (ACCUMULATORS * accumulator_columns(config) - 1).bit_length())


def is_k_major(access: Access, role: Role) -> bool:
    """An operand lies in shared memory as it does in global memory, even in int8."""
    return copy_kind(access, role).along == Role.REDUCTION


def warp_columns(config: Config) -> int:
    return config["block_n"] // config["warps_n"]


def output_boxes(view: GemmView, config: Config) -> tuple[Box, ...]:
    return boxes_of(warp_columns(config), stored_itemsize(view, config), row_starts(config))


@dataclass(frozen=True)
class SharedLayout:
    """Where each part starts. The stages come first."""

    staging_buffers: int  # of each warp
    staging: int
    pipeline_barriers: int
    accumulator_barriers: int
    residual_barriers: int
    allocation: int  # the word that tcgen05.alloc writes
    nbytes: int  # with the room to align the start


def shared_layout(view: GemmView, config: Config) -> SharedLayout:
    """A block has its SM to itself, so a residual gets as many staging buffers as the stages leave room for."""
    warps, staging = epilogue_warps(config), config["stages"] * stage_bytes(view, config)
    accumulators = 2 * config["stages"] * BARRIER_BYTES
    residuals = accumulators + 2 * ACCUMULATORS * BARRIER_BYTES
    allocation = residuals + warps * BARRIER_BYTES
    others = SWIZZLE_ALIGNMENT + staging + allocation + BARRIER_BYTES
    buffers = FEWEST_STAGING_BUFFERS
    if staged_residual(view, config):
        room = (_B200.shared_bytes_per_block - others) // (warps * BUFFER_BYTES)
        if room > buffers:
            buffers = max(buffers, min(room, len(output_boxes(view, config))))
    at = staging + warps * buffers * BUFFER_BYTES
    # A second block on an SM might wait for the first one's tensor memory, so a small block asks for too much for that.
    nbytes = max(others + at - staging, _B200.shared_bytes_per_sm // 2)
    return SharedLayout(buffers, staging, at, at + accumulators, at + residuals, at + allocation, nbytes)
