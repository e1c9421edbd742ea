"""The rules and the cost traits that attention by wgmma and by tcgen05 share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, TypeVar

from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import MAX_MMA_N, WORD_BYTES
from tcsched._kernels.templates.attention import cost
from tcsched._kernels.templates.attention.template import AttentionTemplate
from tcsched._kernels.templates.attention.warp_specialized.plan import SpecializedPlan, padded_widths
from tcsched._kernels.templates.checks import check_shared_bytes
from tcsched._runtime.kernel import Config
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.records import Workload

_Plan = TypeVar("_Plan", bound=SpecializedPlan)


class SpecializedTemplate(AttentionTemplate[_Plan]):
    keys = ("block_m", "block_n", "stages", "split_k")
    block_ms: ClassVar[tuple[int, ...]]
    block_n_step: ClassVar[int]

    @abstractmethod
    def softmax_instructions(self, plan: _Plan) -> float:
        """For a score, with no mask."""

    def check_plan(self, plan: _Plan, gpu: Gpu) -> str | None:
        if plan.block_m not in self.block_ms:
            allowed = ", ".join(map(str, self.block_ms))
            return f"block_m={plan.block_m} must be one of {allowed}: each consumer has {plan.consumer_rows} rows."
        if plan.block_n % self.block_n_step or plan.block_n > MAX_MMA_N:
            return f"block_n={plan.block_n} must be a multiple of {self.block_n_step}, up to {MAX_MMA_N}."
        if (needed := plan.accumulator_registers) > (most := plan.register_shares[1] - WARP):
            return f"its matmuls need {needed} registers a thread, of {most} at most. Use a smaller tile."
        return check_shared_bytes(plan.shared_bytes, gpu)

    def fits_registers(self, workload: Workload, config: Config) -> bool:
        plan = self.plan_type.of(workload, config)
        return plan.least_registers <= plan.register_shares[1]

    def blocks_per_sm(self, workload: Workload, gpu: Gpu, config: Config) -> int:
        return 1

    def plan_traits(self, workload: Attention, gpu: Gpu, plans: Sequence[_Plan]) -> Kernels:
        columns = sum(padded_widths(workload))
        warps, stages = [plan.consumer_warps for plan in plans], [plan.stages for plan in plans]
        kernels = cost.traits(workload, gpu, plans, columns=columns, warps=warps, stages=stages, share_of_peak=1.0)
        return kernels.with_values(
            a_instructions=[
                cost.cycles_a_score(plan, self.softmax_instructions(plan), plan.mask_vector) for plan in plans
            ],
            a_specials=cost.specials_a_score(workload),
            mma_wait_share=[plan.mma_wait_share for plan in plans],
            accumulator_bytes=WORD_BYTES * workload.value_dim / columns,
            shared_bytes=[plan.shared_bytes for plan in plans],
            is_persistent=[plan.is_persistent for plan in plans],
            has_producer=1,
            shared_mma_rows=self.plan_type.consumer_rows,
            fragment_passes=[_share_read(plan) for plan in plans],
        )


def _share_read(plan: SpecializedPlan) -> float:
    """The model takes an MMA to read a tile of A as deep as the keys. It reads Q instead, and never P."""
    keys_and_values = plan.block_n * (plan.depth + plan.columns)
    return (keys_and_values + plan.consumer_rows * plan.depth) / (keys_and_values + plan.consumer_rows * plan.block_n)
