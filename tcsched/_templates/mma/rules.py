"""The `mma` template's rules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tcsched._cost.kernels import Kernels
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Program
from tcsched._templates.gemm.copies import copy_registers, plan_copy
from tcsched._templates.gemm.fragments import MMA_K_BYTES, MMA_M
from tcsched._templates.gemm.rules import accumulator_registers, is_power_of_two
from tcsched._templates.gemm.template import GemmTemplate
from tcsched._templates.mma import cost
from tcsched._templates.mma.registers import held_inputs
from tcsched._workloads.gemm.views import GemmView

if TYPE_CHECKING:
    from tcsched._templates.gemm.problem import Problem

MAX_K_BYTES = 512
MAX_STAGES = 16
_LOOP_REGISTERS = 24


class MmaTemplate(GemmTemplate):
    name = "mma"
    version = 2
    priority = 20

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        if gpu.capability < 80:
            return f"mma needs cp.async and the m16n8k16 instruction, from sm_80; {gpu} is {gpu.arch}."
        return None

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        for key in ("block_m", "block_n", "block_k", "warps_m", "warps_n"):
            if not is_power_of_two(config[key]):
                return f"{key}={config[key]} must be a power of two."
        least, most = MMA_K_BYTES // view.a.itemsize, MAX_K_BYTES // view.a.itemsize
        if not least <= config["block_k"] <= most:
            return f"block_k={config['block_k']} must be from {least} to {most} for {view.workload.dtype}."
        for side in "mn":
            block, warps = config[f"block_{side}"], config[f"warps_{side}"]
            if block < warps * MMA_M:
                return f"block_{side}={block} must give each of warps_{side}={warps} at least {MMA_M}, for ldmatrix."
        if not 2 <= config["stages"] <= MAX_STAGES:
            return f"stages={config['stages']} must be from 2 to {MAX_STAGES}: one is filled while another is read."
        return None

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return config["stages"] * (config["block_m"] + config["block_n"]) * config["block_k"] * view.a.itemsize

    def registers(self, view: GemmView, config: Config) -> int:
        warp_m, warp_n = config["block_m"] // config["warps_m"], config["block_n"] // config["warps_n"]
        fragments = 2 * 4 * (warp_m + warp_n) // MMA_M
        copies = sum(
            copy_registers(access, role, plan_copy(access, role, config[key], config["block_k"], self.threads(config)))
            for (access, role), key in zip(view.operands, ("block_m", "block_n"), strict=True)
        )
        held = sum(held_inputs(view, config).values())
        return accumulator_registers(view, config) + fragments + copies + held + _LOOP_REGISTERS

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        return cost.traits(view, gpu, configs)

    def generate_gemm(self, problem: "Problem", gpu: Gpu, config: Config, name: str) -> Program:
        from tcsched._templates.mma import codegen

        return codegen.generate(problem, gpu, config, name, self.shared_bytes(problem.view, config))
