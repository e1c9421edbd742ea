"""Asking ptxas, through `__launch_bounds__`, to leave room for several blocks on an SM."""

import math
import re

from tcsched._cuda.driver import DEFAULT_CUDA
from tcsched._cuda.gpus import MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM
from tcsched._cuda.nvrtc import Binary, compile_cuda
from tcsched._runtime.program import Launch


def compile_for_occupancy(
    source: str, launch: Launch, arch: str, blocks: int, cuda: int = DEFAULT_CUDA
) -> tuple[str, Binary]:
    """The source that asks for the most blocks, up to `blocks`, at which nothing spills, and its binary."""
    # So many fit whatever the registers. Asking for them would only make ptxas recompute addresses in the main loop.
    certain = max(1, REGISTERS_PER_SM // (MAX_REGISTERS_PER_THREAD * math.prod(launch.block)))
    for count in range(blocks, certain, -1):
        bounded = with_min_blocks(source, launch.name, count)
        binary = compile_cuda(bounded, arch, cuda)
        if not (binary.resources.spill_bytes or binary.resources.stack_bytes):
            return bounded, binary
    return source, compile_cuda(source, arch, cuda)


def with_min_blocks(source: str, function: str, blocks: int) -> str:
    """Rewriting the text spares generating it again for each count."""
    pattern = rf"(__launch_bounds__\(\d+), \d+(\) {re.escape(function)}\()"
    bounded, count = re.subn(pattern, rf"\g<1>, {blocks}\g<2>", source)
    assert count, f"{function} has no launch bounds"
    return bounded
