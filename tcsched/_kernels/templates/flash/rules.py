"""The `flash` template's rules."""

from collections.abc import Sequence

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import MMA_M
from tcsched._kernels.templates.attention.template import AttentionTemplate
from tcsched._kernels.templates.checks import check_mma_sync, check_shared_bytes, check_tcgen05, check_wgmma
from tcsched._kernels.templates.flash import cost
from tcsched._kernels.templates.flash.plan import Plan
from tcsched._runtime.kernel import Config
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.records import Workload

_POWERS_OF_TWO = {"block_n": (16, 32, 64, 128, 256), "warps": (1, 2, 4, 8, 16)}
_LONG, _YIELDING_PRIORITY = 1024, 15


class FlashTemplate(AttentionTemplate[Plan]):
    name = "flash"
    version = 4
    keys = ("block_m", "block_n", "warps", "stages", "split_k")
    plan_type = Plan

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        return check_mma_sync("fused attention", gpu)

    def priority_for(self, workload: Workload, gpu: Gpu) -> int:
        """It yields long sequences to the GPU's own instructions. Its estimates run low, so a near tie is theirs."""
        assert isinstance(workload, Attention)
        has_newer_mmas = check_wgmma(gpu) is None or check_tcgen05(gpu) is None
        return _YIELDING_PRIORITY if has_newer_mmas and min(workload.seq_q, workload.seq_kv) >= _LONG else self.priority

    def check_plan(self, plan: Plan, gpu: Gpu) -> str | None:
        return _check_knobs(plan) or _check_block(plan, gpu)

    def plan_traits(self, workload: Attention, gpu: Gpu, plans: Sequence[Plan]) -> Kernels:
        return cost.traits(workload, gpu, plans)

    def fits_registers(self, workload: Workload, config: Config) -> bool:
        plan = Plan.of(workload, config)
        return plan.least_registers <= plan.register_budget

    def blocks_per_sm(self, workload: Workload, gpu: Gpu, config: Config) -> int:
        """Unasked, ptxas spends registers on the code that skips padding, and so may fit one block fewer."""
        return super().blocks_per_sm(workload, gpu, config) if Plan.of(workload, config).has_padding_mask else 1


def _check_knobs(plan: Plan) -> str | None:
    for key, allowed in _POWERS_OF_TWO.items():
        if (value := getattr(plan, key)) not in allowed:
            return f"{key}={value} must be a power of two from {allowed[0]} to {allowed[-1]}."
    if plan.block_m % (MMA_M * plan.warps):
        return f"block_m={plan.block_m} must give each of warps={plan.warps} a multiple of {MMA_M} rows."
    return None


def _check_block(plan: Plan, gpu: Gpu) -> str | None:
    if reason := check_shared_bytes(plan.shared_bytes, gpu):
        return reason
    if plan.accumulator_registers > plan.register_budget:
        return (
            f"its accumulators alone need {plan.accumulator_registers} registers a thread, and a thread has "
            f"{plan.register_budget}. Use a smaller tile or more warps."
        )
    return None
