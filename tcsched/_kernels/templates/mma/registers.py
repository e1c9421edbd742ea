"""Which of the epilogue's tensors an `mma` thread holds in registers from before the main loop."""

import functools
import math

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import QUAD, WORD_BYTES
from tcsched._kernels.templates.gemm.copies import copy_kind
from tcsched._kernels.templates.gemm.rules import accumulator_registers
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView

# Small tiles have registers to spare, and make the short kernels in which one more latency shows.
_MOST_ACCUMULATOR_REGISTERS = 64
_MOST_HELD_REGISTERS = 24
_MOST_WARPS = 8  # with more, a thread may not have all 255 registers


def held_inputs(view: GemmView, config: Config) -> dict[str, int]:
    """The registers that each takes, by the tensor's name."""
    if config["split_k"] > 1 or config["warps_m"] * config["warps_n"] > _MOST_WARPS:
        return {}
    if accumulator_registers(view, config) > _MOST_ACCUMULATOR_REGISTERS:
        return {}
    return _held(view, config["block_m"] // config["warps_m"], config["block_n"] // config["warps_n"])


@functools.lru_cache(maxsize=4096)
def _held(view: GemmView, warp_m: int, warp_n: int) -> dict[str, int]:
    if not all(copy_kind(access, role).is_async for access, role in view.operands):
        return {}  # the operands pass through the spare registers
    held: dict[str, int] = {}
    for access in view.epilogue_inputs:
        rows = warp_m * QUAD // WARP if access.varies_with(Role.ROW) else 1
        columns = warp_n // QUAD if access.varies_with(Role.COLUMN) else 1
        in_word = min(access.vector_length(Role.COLUMN), WORD_BYTES // access.itemsize)
        registers = rows * math.ceil(columns / in_word)
        if sum(held.values()) + registers <= _MOST_HELD_REGISTERS:
            held[access.tensor.name] = registers
    return held
