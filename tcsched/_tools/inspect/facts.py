"""What can be counted about a compiled kernel without running it."""

import math
from dataclasses import dataclass

from tcsched._kernels.cost.occupancy import block_limits
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.kernel import Kernel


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
    gpu, launch, resources = kernel.gpu, kernel.launches[kernel.program.main_index], kernel.resources
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    limits = block_limits(gpu, threads, resources.registers, launch.shared_bytes)
    limited_by = min(limits, key=lambda resource: float(limits[resource]))
    resident = max(int(limits[limited_by]), 1)
    issued_macs = TEMPLATES[kernel.config["template"]].issued_macs(kernel.workload, kernel.config)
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
        # Cropping a transposed convolution's output can leave fewer multiply-accumulates than its workload counts.
        padding_waste=max(0.0, 1 - kernel.workload.macs / issued_macs),
    )
