"""What can be counted about a compiled kernel without running it."""

import math
from dataclasses import dataclass

from tcsched._configs.rules import WARP
from tcsched._gpus import REGISTERS_PER_SM
from tcsched._runtime.kernel import Kernel
from tcsched._workloads.gemm.tiles import Tiles
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.sizes import ceil_div, round_up

# An SM's registers are split among its four schedulers, and a warp takes them eight a thread at a time.
_SCHEDULERS = 4
_REGISTER_GRANULE = 8


@dataclass(frozen=True)
class Facts:
    """Of the launch that multiplies, with run-time extents at their typical values."""

    launches: int
    blocks: int
    threads: int
    registers: int
    spill_bytes: int  # stack included
    shared_bytes: int
    workspace_bytes: int
    blocks_per_sm: int
    limited_by: str  # what keeps another block off an SM
    occupancy: float  # the share of an SM's threads that those blocks are
    waves: float  # how many times the grid fills the GPU
    padding_waste: float  # the share of the multiply-accumulates that no output needs


def facts_of(kernel: Kernel) -> Facts:
    gpu, launch, resources = kernel.gpu, kernel.launches[0], kernel.resources
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    warp_registers = WARP * round_up(max(resources.registers, 1), _REGISTER_GRANULE)
    reserved = gpu.shared_bytes_per_sm - gpu.shared_bytes_per_block
    limits = {
        "shared memory": gpu.shared_bytes_per_sm // max(launch.shared_bytes + reserved, 1),
        "registers": REGISTERS_PER_SM // _SCHEDULERS // warp_registers * _SCHEDULERS // ceil_div(threads, WARP),
        "threads": gpu.threads_per_sm // threads,
        "blocks": gpu.blocks_per_sm,
    }
    limited_by = min(limits, key=limits.__getitem__)
    resident = max(limits[limited_by], 1)
    tiles = Tiles(view_of(kernel.workload), kernel.config)
    return Facts(
        launches=len(kernel.launches),
        blocks=blocks,
        threads=threads,
        registers=resources.registers,
        spill_bytes=resources.spill_bytes + resources.stack_bytes,
        shared_bytes=launch.shared_bytes,
        workspace_bytes=kernel.workspace_bytes,
        blocks_per_sm=resident,
        limited_by=limited_by,
        occupancy=resident * threads / gpu.threads_per_sm,
        waves=blocks / (resident * gpu.sms),
        # Cropping a transposed convolution's output can leave fewer products than its workload counts.
        padding_waste=max(0.0, 1 - kernel.workload.macs / (tiles.count * tiles.macs_each)),
    )
