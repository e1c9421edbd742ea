"""The `mma_packed` template's rules."""

from collections.abc import Iterator, Sequence

import numpy as np

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import BANKS_BYTES, CACHE_LINE_BYTES, MMA_M, ROWS_AT_ONCE, WORD_BYTES
from tcsched._kernels.templates.base import KnobValues
from tcsched._kernels.templates.checks import is_turing
from tcsched._kernels.templates.gemm.grid import stage_bytes
from tcsched._kernels.templates.gemm.rules import accumulator_registers
from tcsched._kernels.templates.gemm.split_k import last_block_reduction
from tcsched._kernels.templates.mma.rules import MAX_K_BYTES, MmaTemplate
from tcsched._kernels.templates.mma_packed.cost import (
    added_registers,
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
_MOST_ABOVE_SHORTEST = 0.5  # for each weight, where every config's loop is longer than that
_TURING_STAGES = 2
_OTHER_REGISTERS = 76  # beside the accumulator and a K tile's operands, in the kernels that nearly spill


class MmaPackedTemplate(MmaTemplate):
    name = "mma_packed"
    version = 2
    operators = ("dense",)

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, PackedDense)

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        return None

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if is_turing(gpu) and config["stages"] != _TURING_STAGES:
            return f"stages={config['stages']} must be {_TURING_STAGES} on {gpu}: {gpu.arch} has no cp.async."
        most = MAX_K_BYTES // view.a.itemsize
        if not QUAD_K <= config["block_k"] <= most:
            return f"block_k={config['block_k']} must be from {QUAD_K} to {most} for packed weights."
        return super().check_tiling(view, gpu, config)

    def suits_shape(self, view: GemmView, gpu: Gpu, config: Config) -> bool:
        if is_turing(gpu):  # a stage passes through registers
            copied = (stage_bytes(view, config) - _saved_stage_bytes(view, config)) // WORD_BYTES
            if self.registers(view, config) + copied // self.threads(config) > self.register_budget(config):
                return False
        # A warp reads the scales of eight lines at once. If those are longer, they conflict in the banks.
        lines = block_values(packed_workload(view), config["block_k"])
        return config["block_k"] == QUAD_K or all(ROWS_AT_ONCE * each.line_bytes <= BANKS_BYTES for each in lines)

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        """A tile of 16 rows must keep up with DRAM. So it takes one launch, and a short loop."""
        view, configs = view_of(workload), list(super().configs(workload, gpu, space))
        few_rows = [config for config in configs if config["block_m"] == MMA_M]
        in_one_launch = [config for config in few_rows if config["split_k"] == 1 or last_block_reduction(view, config)]
        counts = [loop_instructions(view, config) for config in in_one_launch]
        most, shortest = _MOST_INSTRUCTIONS_PER_BYTE * packed_workload(view).bits / 8, min(counts, default=0)
        most = most if shortest <= most else shortest + _MOST_ABOVE_SHORTEST
        yield from (config for config, count in zip(in_one_launch, counts, strict=True) if count <= most)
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


def _saved_stage_bytes(view: GemmView, config: Config) -> int:
    """Beside a stage of float16 weights."""
    block_n, block_k = config["block_n"], config["block_k"]
    return block_n * block_k * view.a.itemsize - weight_stage_bytes(packed_workload(view), block_n, block_k)
