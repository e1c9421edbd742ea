"""The `mma_packed` template's rules."""

from collections.abc import Iterator, Sequence

import numpy as np

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import BANKS_BYTES, CACHE_LINE_BYTES, MMA_M, ROWS_AT_ONCE
from tcsched._kernels.templates.base import KnobValues
from tcsched._kernels.templates.gemm.rules import accumulator_registers
from tcsched._kernels.templates.gemm.split_k import last_block_reduction
from tcsched._kernels.templates.mma.rules import MAX_K_BYTES, MmaTemplate
from tcsched._kernels.templates.mma_packed.cost import (
    added_registers,
    arithmetic_instructions,
    k_tile_registers,
    loop_instructions,
    widening_instructions,
)
from tcsched._kernels.templates.mma_packed.plan import (
    QUAD_K,
    block_values,
    packed_bytes,
    packed_workload,
    weight_stage_bytes,
)
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import Workload

# At an H100's full bandwidth, this many instructions for each byte of weights take 70% of the schedulers' cycles.
_MOST_INSTRUCTIONS_PER_BYTE = 6
_MOST_BESIDE_ARITHMETIC = 1.375  # what that leaves for each 4-bit weight, if a scale is all its arithmetic
_OTHER_REGISTERS = 76  # beside the accumulator and a K tile's operands, in the kernels that nearly spill


class MmaPackedTemplate(MmaTemplate):
    name = "mma_packed"
    version = 1
    operators = ("dense",)

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, PackedDense)

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        most = MAX_K_BYTES // view.a.itemsize
        if not QUAD_K <= config["block_k"] <= most:
            return f"block_k={config['block_k']} must be from {QUAD_K} to {most} for packed weights."
        return super().check_tiling(view, gpu, config)

    def suits_shape(self, view: GemmView, gpu: Gpu, config: Config) -> bool:
        """A warp reads the scales of eight lines at once. If those are longer, they conflict in the banks."""
        lines = block_values(packed_workload(view), config["block_k"])
        return config["block_k"] == QUAD_K or all(ROWS_AT_ONCE * each.line_bytes <= BANKS_BYTES for each in lines)

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        """A tile of 16 rows must keep up with DRAM. So it takes one launch, and a short loop if any config has one."""
        view, configs = view_of(workload), list(super().configs(workload, gpu, space))
        few_rows = [config for config in configs if config["block_m"] == MMA_M]
        in_one_launch = [config for config in few_rows if config["split_k"] == 1 or last_block_reduction(view, config)]
        most = _most_instructions(packed_workload(view))
        yield from [config for config in in_one_launch if loop_instructions(view, config) <= most] or in_one_launch
        yield from (config for config in configs if config["block_m"] > MMA_M)

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return super().shared_bytes(view, config) - config["stages"] * _saved_stage_bytes(view, config)

    def registers(self, view: GemmView, config: Config) -> int:
        """ptxas may load all of a K tile's operands at once, to reach the barrier early, and then spills."""
        at_once = accumulator_registers(view, config) + k_tile_registers(view, config) + _OTHER_REGISTERS
        return max(super().registers(view, config) + added_registers(packed_workload(view), config), at_once)

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        workload, kernels = packed_workload(view), super().tiling_traits(view, gpu, configs)
        saved = np.array([_saved_stage_bytes(view, config) for config in configs])
        stored = sum(tensor.nbytes_at({}) for tensor in workload.weight_tensors)
        line_bytes = [min(packed_bytes(workload, config["block_k"]), CACHE_LINE_BYTES) for config in configs]
        return kernels.with_values(
            operand_bytes=[kernels.operand_bytes[0], [stored] * len(configs)],
            run_bytes=[kernels.run_bytes[0], line_bytes],
            shared_bytes=kernels.shared_bytes - kernels.stages * saved,
            b_saved_share=saved / (kernels.tile[1] * kernels.block_k * kernels.itemsize),
            b_instructions=[widening_instructions(view, config) for config in configs],
            input_registers=kernels.input_registers + [added_registers(workload, config) for config in configs],
        )


def _most_instructions(workload: PackedDense) -> float:
    """For each weight, in a short loop."""
    by_bandwidth = _MOST_INSTRUCTIONS_PER_BYTE * workload.bits / 8
    return max(by_bandwidth, arithmetic_instructions(workload) + _MOST_BESIDE_ARITHMETIC)


def _saved_stage_bytes(view: GemmView, config: Config) -> int:
    """Beside a stage of float16 weights."""
    block_n, block_k = config["block_n"], config["block_k"]
    return block_n * block_k * view.a.itemsize - weight_stage_bytes(packed_workload(view), block_n, block_k)
