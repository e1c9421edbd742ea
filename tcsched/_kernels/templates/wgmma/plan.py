"""How a `wgmma` block shares out its warps, registers and shared memory."""

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import GPUS, MAX_REGISTERS_PER_THREAD, WARP
from tcsched._kernels.hardware import WARPGROUP_WARPS, WGMMA_M, WORD_BYTES
from tcsched._kernels.templates.warp_specialized.plan import (
    Box,
    SharedLayout,
    boxes_of,
    gathers,
    lay_out,
    staged_residual,
    stored_columns,
    stored_itemsize,
)
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView

WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
_UNSTAGED_REGISTERS = 32  # for the addresses and values of a tensor that is loaded row by row

# A block starts with its registers spread evenly, and setmaxnreg deals them anew. By the consumers of a block and
# the blocks on an SM, the producer's and each consumer's. A lone consumer's block has all that it can use.
_ALL = (MAX_REGISTERS_PER_THREAD, MAX_REGISTERS_PER_THREAD)
_TMA_REGISTERS = {(1, 1): _ALL, (2, 1): (40, 232), (3, 1): (32, 160), (1, 2): (40, 216)}
_GATHER_REGISTERS = {(1, 1): _ALL, (2, 1): (88, 208), (3, 1): (104, 136), (1, 2): (88, 168)}


def is_pingpong(config: Config) -> bool:
    return config["tiles_in_flight"] > 1


def consumer_warps(config: Config) -> int:
    return config["warps_m"] * config["tiles_in_flight"]


def consumers(config: Config) -> int:
    return consumer_warps(config) // WARPGROUP_WARPS


def consumer_rows(config: Config) -> int:
    return config["block_m"] * WARPGROUP_WARPS // config["warps_m"]


def register_shares(view: GemmView, config: Config) -> tuple[int, int]:
    return (_GATHER_REGISTERS if gathers(view) else _TMA_REGISTERS)[consumers(config), config["blocks_per_sm"]]


def most_consumer_registers(config: Config) -> int:
    return _TMA_REGISTERS[consumers(config), config["blocks_per_sm"]][1]


def input_registers(view: GemmView, config: Config) -> int:
    """About how many a consumer's thread needs for the epilogue's tensors. A staged residual needs none."""
    total, staged = 0, staged_residual(view, config)
    for access in view.epilogue_inputs if config["split_k"] == 1 else ():
        if not access.varies_with(Role.ROW):
            total += ceil_div(config["block_n"], 2 * WARP) * ceil_div(2 * access.itemsize, WORD_BYTES)
        elif not access.varies_with(Role.COLUMN):
            total += 2 * consumer_rows(config) // WGMMA_M  # a thread has two of each MMA's rows
        elif access.tensor.name != staged:
            total += _UNSTAGED_REGISTERS
    return total


def output_boxes(view: GemmView, config: Config) -> tuple[Box, ...]:
    row_starts = range(0, consumer_rows(config), WGMMA_M)
    return boxes_of(stored_columns(view, config), stored_itemsize(view, config), row_starts)


def shared_layout(view: GemmView, config: Config) -> SharedLayout:
    """Its own barriers are those that order ping-pong consumers."""
    warps, boxes, barriers = consumer_warps(config), output_boxes(view, config), config["tiles_in_flight"]
    return lay_out(
        view,
        config,
        GPUS["h100"],
        b_columns=config["block_n"],
        warps=warps,
        buffer_rows=WARP_ROWS,
        boxes=boxes,
        own_barriers=barriers,
    )
