"""What `flash` kernels ask of the hardware."""

from collections.abc import Sequence

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.templates.attention import cost
from tcsched._kernels.templates.flash.plan import Plan
from tcsched._kernels.templates.gemm.cost import warp_level_share
from tcsched._workloads.attention.workload import Attention


def traits(workload: Attention, gpu: Gpu, plans: Sequence[Plan]) -> Kernels:
    columns, share = workload.head_dim + workload.value_dim, warp_level_share(gpu)
    warps, stages = [plan.warps for plan in plans], [plan.stages for plan in plans]
    kernels = cost.traits(workload, gpu, plans, columns=columns, warps=warps, stages=stages, share_of_peak=share)
    return kernels.with_values(
        a_instructions=[cost.cycles_a_score(plan, cost.softmax_instructions(plan), plan.mask_vector) for plan in plans],
        accumulator_bytes=[_held_bytes_a_row(plan) / columns for plan in plans],
        shared_bytes=[plan.shared_bytes for plan in plans],
        barriers=[2 if plan.stages == 1 else 1 for plan in plans],
        fragment_passes=[1 + (not plan.holds_q) * _q_reads(plan) for plan in plans],
    )


def _held_bytes_a_row(plan: Plan) -> float:
    """The model counts the loop's own registers itself."""
    return 4 * (plan.row_registers + plan.holds_q * plan.q_registers) * plan.threads / plan.block_m


def _q_reads(plan: Plan) -> float:
    """What a warp reads of Q for each tile of keys, as a share of what it reads of K and V."""
    workload = plan.workload
    return plan.block_m / plan.warps * workload.head_dim / (plan.block_n * (workload.head_dim + workload.value_dim))
