"""What `grouped` kernels ask of the hardware.

To the cost model a block is a GEMM that takes one K tile for each 16 pixels. Its B has a column for each of those
pixels in each group, and its A is the weights, which stay in registers.
"""

from collections.abc import Sequence

import numpy as np

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import CACHE_LINE_BYTES, MMA_M, MMA_N
from tcsched._kernels.templates.gemm.cost import gemm_traits, warp_level_share
from tcsched._kernels.templates.grouped.plan import Plan
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.views import view_of

_MOVES_AN_MMA = 3  # that put a fragment's words in neighbouring registers
_STORE_INSTRUCTIONS = 5  # for one output, with its selection and its exchange between lanes


def traits(conv: Conv, gpu: Gpu, plans: Sequence[Plan]) -> Kernels:
    groups, rows, _, depth = view_of(conv).shape
    tilings = [
        {
            "block_m": plan.issued_columns,
            "block_n": MMA_M * plan.block_groups,
            "block_k": depth,
            "warps_m": 1,
            "warps_n": plan.warps,
            "stages": plan.stages,
            "split_k": 1,
        }
        for plan in plans
    ]
    kernels = gemm_traits(view_of(conv), gpu, tilings, share_of_peak=warp_level_share(gpu))
    steps = np.array([ceil_div(min(plan.block_m, rows), MMA_M) for plan in plans])
    outputs = steps * [plan.group_columns / plan.issued_columns for plan in plans]  # for each element of the tile
    moves = np.array([plan.block_groups * plan.k_steps * _MOVES_AN_MMA for plan in plans])
    return kernels.with_values(
        batch=[ceil_div(groups, plan.block_groups) * ceil_div(rows, plan.block_m) for plan in plans],
        extent=kernels.tile,
        depth=steps * depth,
        operand_bytes=kernels.operand_bytes[::-1],
        a_instructions=moves * WARP / (kernels.tile[0] * depth),
        output_bytes=kernels.output_bytes * outputs,
        residual_bytes=kernels.residual_bytes * outputs,
        output_instructions=(kernels.output_instructions + _STORE_INSTRUCTIONS) * outputs,
        output_specials=kernels.output_specials * outputs,
        input_registers=[plan.weight_registers for plan in plans],
        shared_bytes=[plan.shared_bytes for plan in plans],
        fragment=[[MMA_N], [MMA_M]],
        group_rows=1,
        vector_bytes=VECTOR_BYTES,
        run_bytes=[min(plan.line_bytes, CACHE_LINE_BYTES) for plan in plans],
        is_async=1,
        is_gathered=0,  # a thread's copies share one pixel, and their taps are constants
        inputs_from_dram=1,  # the weights
    )
