"""ptxas is asked for the blocks that the cost model assumes, and for fewer only to avoid a spill."""

import tcsched
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._kernels.toolchain.launch_bounds import compile_for_occupancy
from tcsched._tools.inspect.facts import facts_of

TILE = {"template": "mma", "block_m": 128, "block_k": 32, "warps_m": 2, "warps_n": 2, "stages": 2, "split_k": 1}


def test_the_modelled_blocks_fit():
    kernel = tcsched.build("dense:m=4096,n=4096,k=512,epilogue=bias+gelu", "a100", {**TILE, "block_n": 64})
    assert facts_of(kernel).blocks_per_sm >= TEMPLATES["mma"].blocks_per_sm(kernel.workload, kernel.gpu, kernel.config)
    assert "__launch_bounds__(128, 3)" in kernel.source


def test_a_count_that_spills_is_lowered():
    kernel = tcsched.build("dense:m=256,n=256,k=512", "a100", {**TILE, "block_n": 128})
    # Four blocks would leave a thread no register beside its accumulator.
    source, binary = compile_for_occupancy(kernel.source, kernel.launches[0], "sm_80", blocks=4)
    assert "__launch_bounds__(128, 4)" not in source
    assert binary.resources.defect is None
