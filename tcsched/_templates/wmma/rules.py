"""The `wmma` template's rules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tcsched._cost.kernels import Kernels
from tcsched._gpus import WARP, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Program
from tcsched._templates.gemm.copies import WORD_BYTES, copy_registers
from tcsched._templates.gemm.rules import COMMON_KEYS, accumulator_registers, is_power_of_two
from tcsched._templates.gemm.template import GemmTemplate
from tcsched._templates.wmma import cost, layout
from tcsched._templates.wmma.layout import FRAGMENT_K, FRAGMENT_N_BY_M, has_async_copies, sides_of
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import ceil_div

if TYPE_CHECKING:
    from tcsched._templates.gemm.problem import Problem

MAX_BLOCK_K = 256
MAX_STAGES = 8
DOUBLE_BUFFERED = 2
_LOOP_REGISTERS = 28


class WmmaTemplate(GemmTemplate):
    name = "wmma"
    version = 2
    priority = 10
    keys = (*COMMON_KEYS, "fragment_m")

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if config["fragment_m"] not in FRAGMENT_N_BY_M:
            return f"fragment_m={config['fragment_m']} must be 8, 16 or 32."
        for key in ("block_m", "block_n", "block_k", "warps_m", "warps_n"):
            if not is_power_of_two(config[key]):
                return f"{key}={config[key]} must be a power of two."
        if not FRAGMENT_K <= config["block_k"] <= MAX_BLOCK_K:
            return f"block_k={config['block_k']} must be from {FRAGMENT_K} to {MAX_BLOCK_K}."
        if not has_async_copies(gpu) and config["stages"] != DOUBLE_BUFFERED:
            return f"stages={config['stages']} must be {DOUBLE_BUFFERED} on {gpu}: {gpu.arch} has no cp.async."
        if not DOUBLE_BUFFERED <= config["stages"] <= MAX_STAGES:
            return f"stages={config['stages']} must be from 2 to {MAX_STAGES}: one is filled while another is read."
        for letter, side in zip("mn", sides_of(view, config), strict=True):
            if side.per_warp < side.fragment:
                return (
                    f"block_{letter}={side.block} must give each of warps_{letter}={side.warps} a whole fragment, "
                    f"which takes {side.fragment} with fragment_m={config['fragment_m']}."
                )
        return None

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return layout.shared_bytes(view, config)

    def group_rows(self, view: GemmView, config: Config) -> int:
        return layout.group_rows(view, config)

    def registers(self, view: GemmView, config: Config) -> int:
        total = accumulator_registers(view, config) + _LOOP_REGISTERS
        for side in sides_of(view, config):
            plan = side.copy
            total += side.per_warp * FRAGMENT_K * side.access.itemsize // (WARP * WORD_BYTES)
            total += copy_registers(side.access, side.role, plan)
            if plan.kind.is_async and config["stages"] == DOUBLE_BUFFERED:
                # This may be sm_75, where every copy passes through registers.
                total += ceil_div(side.block * side.block_k * side.access.itemsize, side.threads * WORD_BYTES)
        return total

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        return cost.traits(view, gpu, configs)

    def generate_gemm(self, problem: "Problem", gpu: Gpu, config: Config, name: str) -> Program:
        from tcsched._templates.wmma import codegen

        return codegen.generate(problem, gpu, config, name)
