"""The `flash_tcgen05` template's rules."""

from collections.abc import Sequence

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import QUAD, TENSOR_MEMORY_COLUMNS
from tcsched._kernels.templates.attention.warp_specialized.template import SpecializedTemplate
from tcsched._kernels.templates.checks import check_tcgen05
from tcsched._kernels.templates.flash_tcgen05.plan import Plan
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.records import Workload

_SCORE_INSTRUCTIONS = 3  # ex2, and half each of a maximum, an FMA, a sum and a conversion
_ROW_INSTRUCTIONS = 8  # of each of a row's lanes, for each tile of keys


class FlashTcgen05Template(SpecializedTemplate[Plan]):
    name = "flash_tcgen05"
    version = 1
    plan_type = Plan
    block_ms = (128, 256)
    block_n_step = 32

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        return check_tcgen05(gpu)

    def check_plan(self, plan: Plan, gpu: Gpu) -> str | None:
        if reason := super().check_plan(plan, gpu):
            return reason
        if plan.used_columns > TENSOR_MEMORY_COLUMNS:
            return (
                f"its scores and outputs need {plan.used_columns} columns of tensor memory, and an SM has "
                f"{TENSOR_MEMORY_COLUMNS}. Use a smaller tile."
            )
        return None

    def softmax_instructions(self, plan: Plan) -> float:
        return _SCORE_INSTRUCTIONS + QUAD * _ROW_INSTRUCTIONS / plan.block_n

    def plan_traits(self, workload: Attention, gpu: Gpu, plans: Sequence[Plan]) -> Kernels:
        return super().plan_traits(workload, gpu, plans).with_values(has_tensor_memory=1)
