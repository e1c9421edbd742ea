"""The `tcgen05` template's rules."""

from collections.abc import Sequence
from typing import ClassVar

from tcsched._base.dtypes import is_integer
from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import REGISTERS_PER_SM, WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.occupancy import SCHEDULERS
from tcsched._kernels.hardware import LINE_BYTES, TCGEN05_M, TENSOR_MEMORY_COLUMNS, WARPGROUP_WARPS
from tcsched._kernels.templates.base import Knobs
from tcsched._kernels.templates.checks import check_tcgen05
from tcsched._kernels.templates.gemm.cost import gemm_traits, steps_by_column
from tcsched._kernels.templates.gemm.grid import cluster_size
from tcsched._kernels.templates.gemm.rules import COMMON_KEYS
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.tcgen05 import plan
from tcsched._kernels.templates.warp_specialized.plan import (
    PAIR,
    check_block_k,
    check_cluster,
    check_stages,
    check_view,
    gather_registers,
    gathers,
    has_tiles_for_cluster,
    is_k_major,
    staged_residual,
)
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.pixel_boxes import GATHER
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.gemm.workload import GemmWorkload

_INT8_CAPABILITIES = (100, 110)  # by the PTX ISA's target notes, sm_103 has no kind::i8
_EPILOGUE_REGISTERS = 120


class Tcgen05Template(GemmTemplate):
    name = "tcgen05"
    version = 3
    priority = 20
    can_widen_first = True
    keys = (*COMMON_KEYS, "window_copy", "cluster_m")
    added_knobs: ClassVar[Knobs] = {"window_copy": GATHER, "cluster_m": 1}

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        if reason := check_tcgen05(gpu):
            return reason
        if view.a.itemsize == 1 and gpu.capability not in _INT8_CAPABILITIES:
            return f"tcgen05 multiplies int8 on sm_100 and sm_110 alone; {gpu} is {gpu.arch}."
        return check_view(view, self.name, int8_needs_k_major=False)

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if reason := check_block_k(view, config):
            return reason
        if config["warps_m"] != WARPGROUP_WARPS or config["warps_n"] not in (1, 2):
            return "warps_m must be 4, as a warp reads a quarter of tensor memory's lanes, and warps_n must be 1 or 2."
        if config["block_m"] not in (TCGEN05_M, 2 * TCGEN05_M):
            return f"block_m={config['block_m']} must be {TCGEN05_M} or {2 * TCGEN05_M}."
        return check_stages(view, config) or (_check_pair(view, config) if config["cluster_m"] > 1 else None)

    def check_knobs(self, config: Config) -> str | None:
        return check_cluster(config)

    def suits_shape(self, view: GemmView, gpu: Gpu, config: Config) -> bool:
        return has_tiles_for_cluster(view, config)

    def check_accumulator(self, view: GemmView, config: Config) -> str | None:
        if (needed := plan.ACCUMULATORS * plan.accumulator_columns(config)) > TENSOR_MEMORY_COLUMNS:
            return (
                f"its two accumulators need {needed} columns of tensor memory, and an SM has "
                f"{TENSOR_MEMORY_COLUMNS}. Use a smaller tile."
            )
        return None

    def arch(self, gpu: Gpu) -> str:
        return f"sm_{gpu.capability}a"

    def threads(self, config: Config) -> int:
        return plan.threads(config)

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return plan.shared_layout(view, config).nbytes

    def registers(self, view: GemmView, config: Config) -> int:
        return max(_EPILOGUE_REGISTERS, gather_registers(view, config))

    def register_budget(self, config: Config) -> int:
        """Each scheduler has its own registers, and one of them has the odd warp."""
        return REGISTERS_PER_SM // (SCHEDULERS * WARP * ceil_div(self.threads(config), SCHEDULERS * WARP))

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        # A thread reads its row's bias from L2, a fragment ahead. Only a residual that TMA stages costs it no load.
        inputs, paired = len(view.epilogue_inputs), [cluster_size(config) > 1 for config in configs]
        single, saved = _epilogue_instructions(view.workload)
        return gemm_traits(view, gpu, configs, share_of_peak=1.0).with_values(
            # A paired instruction takes two cycles, so it saves time only where a scheduler has another warp to run.
            output_instructions=[single - saved * (config["warps_n"] > 1) for config in configs],
            is_persistent=1,
            has_producer=1,
            is_paired=paired,
            has_cluster=paired,
            shared_mma_rows=TCGEN05_M,
            has_tensor_memory=1,
            overlaps_epilogue=1,
            store_rounds=[len(plan.output_boxes(view, config)) for config in configs],
            inputs_from_l2=[inputs > bool(staged_residual(view, config)) for config in configs],
            inputs_from_dram=0,
            # Even int8 is never transposed on the way.
            is_async=1,
            vector_bytes=VECTOR_BYTES,
        )


def _epilogue_instructions(workload: GemmWorkload) -> tuple[float, float]:
    """For one output, and how many pairs save. An int8 GEMM's sums are of integers or fused, and stay single."""
    steps = steps_by_column(workload)
    paired = sum(kind.paired * share for kind, share in steps if kind.is_activation or not is_integer(workload.dtype))
    return sum(kind.instructions * share for kind, share in steps), paired / 2


def _check_pair(view: GemmView, config: Config) -> str | None:
    if gathers(view):
        return f"cluster_m={PAIR} needs TMA to load both operands, since cp.async cannot signal the other block."
    # Each block's half of B is whole TMA boxes. The instruction's N is a multiple of 16, or of 32 for int8.
    step = 32 // view.b.itemsize if is_k_major(view.b, Role.COLUMN) else PAIR * LINE_BYTES // view.b.itemsize
    if config["block_n"] % step:
        return f"block_n={config['block_n']} must be a multiple of {step} here, for each block of a pair to hold half."
    return None
