"""The `tcgen05` template's rules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tcsched._cost.kernels import Kernels
from tcsched._cost.occupancy import SCHEDULERS
from tcsched._gpus import REGISTERS_PER_SM, WARP, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Program
from tcsched._templates.gemm.template import GemmTemplate
from tcsched._templates.tcgen05 import cost, plan
from tcsched._templates.warp_specialized.plan import LINE_BYTES, WARPGROUP_WARPS, check_view, gathers
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import ceil_div

if TYPE_CHECKING:
    from tcsched._templates.gemm.problem import Problem

MAX_STAGES = 16
# The PTX ISA's target notes for tcgen05.mma. RTX 50 parts have no tcgen05, and sm_103 has no kind::i8.
_CAPABILITIES, _INT8_CAPABILITIES = (100, 103, 110), (100, 110)
_EPILOGUE_REGISTERS = 120
_GATHER_OVERHEAD = 48
_LINES_A_PASS = 16  # that a gathering producer's threads cover at once


class Tcgen05Template(GemmTemplate):
    name = "tcgen05"
    version = 1
    priority = 20

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        if gpu.capability not in _CAPABILITIES:
            return f"tcgen05 exists on sm_100, sm_103 and sm_110 alone; {gpu} is {gpu.arch}."
        if view.a.itemsize == 1 and gpu.capability not in _INT8_CAPABILITIES:
            return f"tcgen05 multiplies int8 on sm_100 and sm_110 alone; {gpu} is {gpu.arch}."
        return check_view(view, self.name, int8_needs_k_major=False)

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if config["block_k"] * view.a.itemsize != LINE_BYTES:
            return f"block_k={config['block_k']} must be {LINE_BYTES // view.a.itemsize}, to fill a swizzled line."
        if config["warps_m"] != WARPGROUP_WARPS or config["warps_n"] not in (1, 2):
            return "warps_m must be 4, as a warp reads a quarter of tensor memory's lanes, and warps_n must be 1 or 2."
        if config["block_m"] not in (plan.MMA_ROWS, 2 * plan.MMA_ROWS):
            return f"block_m={config['block_m']} must be {plan.MMA_ROWS} or {2 * plan.MMA_ROWS}."
        step = (32 if view.out.itemsize == 1 else 16) * config["warps_n"]
        if not plan.is_k_major(view.b, Role.COLUMN):
            step = LINE_BYTES // view.b.itemsize
        if config["block_n"] % step or config["block_n"] > plan.MAX_WIDTH:
            return f"block_n={config['block_n']} must be a multiple of {step} here, up to {plan.MAX_WIDTH}."
        if not 2 <= config["stages"] <= MAX_STAGES:
            return f"stages={config['stages']} must be from 2 to {MAX_STAGES}."
        return None

    def check_accumulator(self, view: GemmView, config: Config) -> str | None:
        if (needed := plan.ACCUMULATORS * plan.accumulator_columns(config)) > plan.TENSOR_MEMORY_COLUMNS:
            return (
                f"its two accumulators need {needed} columns of tensor memory, and an SM has "
                f"{plan.TENSOR_MEMORY_COLUMNS}. Use a smaller tile."
            )
        return None

    def threads(self, config: Config) -> int:
        return plan.threads(config)

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return plan.shared_layout(view, config).nbytes

    def registers(self, view: GemmView, config: Config) -> int:
        """A gathering producer holds an offset and coordinates for each of its lines."""
        gather = config["block_m"] // _LINES_A_PASS * (2 + len(view.a.bounds)) + _GATHER_OVERHEAD
        return max(_EPILOGUE_REGISTERS, gather if gathers(view) else 0)

    def register_budget(self, config: Config) -> int:
        """Each scheduler has its own registers, and one of them has the odd warp."""
        return REGISTERS_PER_SM // (SCHEDULERS * WARP * ceil_div(self.threads(config), SCHEDULERS * WARP))

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        return cost.traits(view, gpu, configs)

    def generate_gemm(self, problem: "Problem", gpu: Gpu, config: Config, name: str) -> Program:
        from tcsched._templates.tcgen05 import codegen

        return codegen.generate(problem, gpu, config, name)
