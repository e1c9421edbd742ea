"""How a `wgmma` block shares out its warps, registers and shared memory."""

import math

from tcsched._gpus import WARP
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._templates.gemm.tma import is_plain
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView

WARPGROUP_WARPS = 4
WARPGROUP = WARPGROUP_WARPS * WARP
WGMMA_M = 64
WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
MAX_WIDTH = 256
LINE_BYTES = 128  # of a K tile: the widest swizzle
SWIZZLE_ALIGNMENT = 1024  # its pattern repeats every eight lines, and is tied to the address
STAGING_BUFFERS_PER_WARP = 2  # one is filled while TMA stores the other
BARRIER_BYTES = 8

# With two consumers a thread starts with 168 registers, and setmaxnreg deals them anew: (producer, each consumer).
TMA_REGISTERS, GATHER_REGISTERS = (40, 232), (88, 208)


def consumers(config: Config) -> int:
    return config["warps_m"] // WARPGROUP_WARPS


def gathers(view: GemmView) -> bool:
    """Whether A needs a cp.async producer, as a convolution's windows do."""
    return not is_plain(view.a, (Role.ROW, Role.REDUCTION))


def register_shares(view: GemmView) -> tuple[int, int]:
    return GATHER_REGISTERS if gathers(view) else TMA_REGISTERS


def stage_bytes(view: GemmView, config: Config) -> int:
    return (config["block_m"] + config["block_n"]) * config["block_k"] * view.a.itemsize


def staging_bytes(config: Config) -> int:
    return config["warps_m"] * STAGING_BUFFERS_PER_WARP * WARP_ROWS * LINE_BYTES


def staging_line_bytes(view: GemmView, config: Config) -> int:
    """The widest swizzled line that divides the tile's output."""
    return math.gcd(LINE_BYTES, config["block_n"] * _stored_itemsize(view, config))


def _stored_itemsize(view: GemmView, config: Config) -> int:
    return view.out.itemsize if config["split_k"] == 1 else PARTIAL_SUM_BYTES
