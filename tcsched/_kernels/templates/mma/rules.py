"""The `mma` template's rules."""

from collections.abc import Sequence

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import MMA_K_BYTES, MMA_M
from tcsched._kernels.templates.checks import check_mma_sync, check_powers_of_two, check_stage_count
from tcsched._kernels.templates.gemm.copies import copy_registers, plan_copy
from tcsched._kernels.templates.gemm.cost import gemm_traits, warp_level_share
from tcsched._kernels.templates.gemm.grid import stage_bytes
from tcsched._kernels.templates.gemm.norm import shared_bytes_of_norm
from tcsched._kernels.templates.gemm.rules import accumulator_registers
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.mma.registers import held_inputs
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.norm import NORM_ROWS
from tcsched._workloads.gemm.views import GemmView

MAX_K_BYTES = 512
MAX_STAGES = 16
_LOOP_REGISTERS = 24


def has_norm_inside(view: GemmView, config: Config) -> bool:
    return bool(view.workload.norm) and config["block_m"] <= NORM_ROWS


class MmaTemplate(GemmTemplate):
    name = "mma"
    version = 5
    priority = 20
    can_rotate = True

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        return check_mma_sync(self.name, gpu)

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if reason := check_powers_of_two(config):
            return reason
        least, most = MMA_K_BYTES // view.a.itemsize, MAX_K_BYTES // view.a.itemsize
        if not least <= config["block_k"] <= most:
            return f"block_k={config['block_k']} must be from {least} to {most} for {view.workload.dtype}."
        for side in "mn":
            block, warps = config[f"block_{side}"], config[f"warps_{side}"]
            if block < warps * MMA_M:
                return f"block_{side}={block} must give each of warps_{side}={warps} at least {MMA_M}, for ldmatrix."
        return check_stage_count(config["stages"], MAX_STAGES)

    def has_norm_inside(self, view: GemmView, config: Config) -> bool:
        return has_norm_inside(view, config)

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        of_norm = shared_bytes_of_norm(view, config) if has_norm_inside(view, config) else 0
        return config["stages"] * stage_bytes(view, config) + of_norm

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
        held = [held_inputs(view, config) for config in configs]
        return gemm_traits(view, gpu, configs, share_of_peak=warp_level_share(gpu)).with_values(
            input_registers=[sum(tensors.values()) for tensors in held],
            inputs_from_l2=[len(tensors) < len(view.epilogue_inputs) for tensors in held],
            inputs_from_dram=0,
        )
