"""How a `wgmma` block shares out its warps, registers and shared memory."""

from dataclasses import dataclass

from tcsched._gpus import GPUS, MAX_REGISTERS_PER_THREAD, WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.copies import WORD_BYTES
from tcsched._templates.warp_specialized.plan import (
    BARRIER_BYTES,
    FEWEST_STAGING_BUFFERS,
    LINE_BYTES,
    SWIZZLE_ALIGNMENT,
    WARPGROUP_WARPS,
    Box,
    boxes_of,
    gathers,
    stage_bytes,
    staged_residual,
    stored_itemsize,
)
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import ceil_div

WGMMA_M = 64
WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
MAX_WIDTH = 256
BUFFER_BYTES = WARP_ROWS * LINE_BYTES
_UNSTAGED_REGISTERS = 32  # for the addresses and values of a tensor that is loaded row by row
_HOPPER = GPUS["h100"]

# A block starts with its registers spread evenly, and setmaxnreg deals them anew. By the number of consumers, the
# producer's and each consumer's. With one consumer, every thread has all that it can use.
_ALL = (MAX_REGISTERS_PER_THREAD, MAX_REGISTERS_PER_THREAD)
TMA_REGISTERS = {1: _ALL, 2: (40, 232), 3: (32, 160)}
_GATHER_REGISTERS = {1: _ALL, 2: (88, 208), 3: (104, 136)}


def is_pingpong(config: Config) -> bool:
    return config["tiles_in_flight"] > 1


def consumer_warps(config: Config) -> int:
    return config["warps_m"] * config["tiles_in_flight"]


def consumers(config: Config) -> int:
    return consumer_warps(config) // WARPGROUP_WARPS


def consumer_rows(config: Config) -> int:
    return config["block_m"] * WARPGROUP_WARPS // config["warps_m"]


def register_shares(view: GemmView, config: Config) -> tuple[int, int]:
    return (_GATHER_REGISTERS if gathers(view) else TMA_REGISTERS)[consumers(config)]


def input_registers(view: GemmView, config: Config) -> int:
    """About how many a consumer's thread needs for the epilogue's tensors. A staged residual needs none."""
    total, staged = 0, staged_residual(view, config)
    for access in view.epilogue_inputs if config["split_k"] == 1 else ():
        if not access.varies_with(Role.ROW):
            total += ceil_div(config["block_n"], 2 * WARP) * ceil_div(2 * access.itemsize, WORD_BYTES)
        elif access.tensor.name != staged:
            total += _UNSTAGED_REGISTERS
    return total


def output_boxes(view: GemmView, config: Config) -> tuple[Box, ...]:
    return boxes_of(config["block_n"], stored_itemsize(view, config), range(0, consumer_rows(config), WGMMA_M))


@dataclass(frozen=True)
class SharedLayout:
    """Where each part starts. The stages come first."""

    staging_buffers: int  # of each warp
    staging: int
    pipeline_barriers: int
    order_barriers: int
    residual_barriers: int
    nbytes: int  # with the room to align the start


def shared_layout(view: GemmView, config: Config) -> SharedLayout:
    """A block has its SM to itself, so a residual gets as many staging buffers as the stages leave room for."""
    warps, staging = consumer_warps(config), config["stages"] * stage_bytes(view, config)
    order = 2 * config["stages"] * BARRIER_BYTES
    residual = order + config["tiles_in_flight"] * BARRIER_BYTES
    others = SWIZZLE_ALIGNMENT + staging + residual + warps * BARRIER_BYTES
    buffers = FEWEST_STAGING_BUFFERS
    if staged_residual(view, config):
        room = (_HOPPER.shared_bytes_per_block - others) // (warps * BUFFER_BYTES)
        if room > buffers:
            buffers = max(buffers, min(room, len(output_boxes(view, config))))
    barriers = staging + warps * buffers * BUFFER_BYTES
    # A second block on an SM would leave another SM idle, so a small block asks for too much for that.
    nbytes = max(others + barriers - staging, _HOPPER.shared_bytes_per_sm // 2)
    return SharedLayout(buffers, staging, barriers, barriers + order, barriers + residual, nbytes)
