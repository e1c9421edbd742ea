"""The `wmma` template's rules."""

from collections.abc import Sequence

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import WORD_BYTES
from tcsched._kernels.templates.checks import check_powers_of_two, check_stage_count
from tcsched._kernels.templates.gemm.copies import copy_registers
from tcsched._kernels.templates.gemm.cost import FRAGMENT, gemm_traits, warp_level_share
from tcsched._kernels.templates.gemm.rules import COMMON_KEYS, accumulator_registers
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.wmma import layout
from tcsched._kernels.templates.wmma.layout import FRAGMENT_K, FRAGMENT_N_BY_M, has_async_copies, sides_of
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.views import GemmView

MAX_BLOCK_K = 256
MAX_STAGES = 8
DOUBLE_BUFFERED = 2
_LOOP_REGISTERS = 28
# Assumed, not measured: wmma loads no fragments ahead of a barrier, so its tensor cores wait after each.
_SHARE_OF_MMA = 0.9


class WmmaTemplate(GemmTemplate):
    name = "wmma"
    version = 5
    has_last_block_reduction = False
    priority = 10
    keys = (*COMMON_KEYS, "fragment_m")

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        if view.workload.gate:
            return "wmma has no gate, since its schedule makes each output from one accumulator."
        if view.workload.norm:
            return "wmma has no norm, since its schedule reads x as it is given."
        return None

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if config["fragment_m"] not in FRAGMENT_N_BY_M:
            return f"fragment_m={config['fragment_m']} must be 8, 16 or 32."
        if reason := check_powers_of_two(config):
            return reason
        if not FRAGMENT_K <= config["block_k"] <= MAX_BLOCK_K:
            return f"block_k={config['block_k']} must be from {FRAGMENT_K} to {MAX_BLOCK_K}."
        if not has_async_copies(gpu) and config["stages"] != DOUBLE_BUFFERED:
            return f"stages={config['stages']} must be {DOUBLE_BUFFERED} on {gpu}: {gpu.arch} has no cp.async."
        if reason := check_stage_count(config["stages"], MAX_STAGES):
            return reason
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
        # wmma multiplies int8 in 16×16×16 steps, which run at half the rate from sm_80 on.
        share = _SHARE_OF_MMA * (0.5 if view.a.itemsize == 1 and gpu.capability >= 80 else 1.0)
        rows = [config.get("fragment_m", FRAGMENT) for config in configs]
        kernels = gemm_traits(view, gpu, configs, share_of_peak=warp_level_share(gpu) * share)
        return kernels.with_values(fragment=(rows, [FRAGMENT**2 / each for each in rows]), stages_output=1)
