"""How a `tcgen05` block shares out its warps, tensor memory and shared memory.

The producer warpgroup comes first, then the `warps_m` × `warps_n` epilogue warps, then the warp that issues the MMAs.
"""

from tcsched._cuda.gpus import GPUS, WARP
from tcsched._kernels.hardware import BARRIER_BYTES, TCGEN05_M, WARPGROUP
from tcsched._kernels.templates.warp_specialized.plan import (
    Box,
    SharedLayout,
    boxes_of,
    lay_out,
    stored_columns,
    stored_itemsize,
)
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.views import GemmView

ACCUMULATORS = 2  # the epilogue reads one while the MMAs fill the other
_FEWEST_COLUMNS = 32


def epilogue_warps(config: Config) -> int:
    return config["warps_m"] * config["warps_n"]


def threads(config: Config) -> int:
    return WARPGROUP + WARP * (epilogue_warps(config) + 1)


def row_starts(config: Config) -> range:
    """Of the tile's MMAs. Their accumulators lie side by side in tensor memory."""
    return range(0, config["block_m"], TCGEN05_M)


def accumulator_columns(config: Config) -> int:
    return len(row_starts(config)) * config["block_n"]


def allocated_columns(config: Config) -> int:
    """Tensor memory is allocated in powers of two."""
    return max(_FEWEST_COLUMNS, 1 << (ACCUMULATORS * accumulator_columns(config) - 1).bit_length())


def warp_columns(config: Config) -> int:
    return config["block_n"] // config["warps_n"]


def output_boxes(view: GemmView, config: Config) -> tuple[Box, ...]:
    return boxes_of(stored_columns(view, config), stored_itemsize(view, config), row_starts(config))


def shared_layout(view: GemmView, config: Config) -> SharedLayout:
    """Its own barriers are the accumulators', and one before a pair frees them. tcgen05.alloc writes its own word."""
    return lay_out(
        view,
        config,
        GPUS["b200"],
        b_columns=config["block_n"] // config["cluster_m"],
        warps=epilogue_warps(config),
        buffer_rows=WARP,
        boxes=output_boxes(view, config),
        own_barriers=2 * ACCUMULATORS + (config["cluster_m"] > 1),
        own_bytes=BARRIER_BYTES,
    )
