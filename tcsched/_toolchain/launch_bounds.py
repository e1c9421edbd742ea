"""Asking ptxas, through `__launch_bounds__`, to leave room for several blocks on an SM."""

import re

from tcsched._toolchain.nvrtc import Binary, compile_cuda


def compile_for_occupancy(source: str, function: str, arch: str, blocks: int) -> tuple[str, Binary]:
    """The source that asks for the most blocks, up to `blocks`, at which nothing spills, and its binary."""
    while True:
        bounded = with_min_blocks(source, function, blocks) if blocks > 1 else source
        binary = compile_cuda(bounded, arch)
        if blocks == 1 or not (binary.resources.spill_bytes or binary.resources.stack_bytes):
            return bounded, binary
        blocks -= 1


def with_min_blocks(source: str, function: str, blocks: int) -> str:
    """Rewriting the text spares generating it again for each count."""
    pattern = rf"(__launch_bounds__\(\d+), \d+(\) {re.escape(function)}\()"
    bounded, count = re.subn(pattern, rf"\g<1>, {blocks}\g<2>", source)
    assert count, f"{function} has no launch bounds"
    return bounded
