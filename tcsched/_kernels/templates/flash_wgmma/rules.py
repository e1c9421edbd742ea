"""The `flash_wgmma` template's rules."""

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.attention import cost
from tcsched._kernels.templates.attention.template import MAX_STAGES
from tcsched._kernels.templates.attention.warp_specialized.plan import MMA_K
from tcsched._kernels.templates.attention.warp_specialized.template import SpecializedTemplate
from tcsched._kernels.templates.checks import check_stage_count, check_wgmma
from tcsched._kernels.templates.flash_wgmma.plan import Plan
from tcsched._workloads.records import Workload


class FlashWgmmaTemplate(SpecializedTemplate[Plan]):
    name = "flash_wgmma"
    version = 1
    plan_type = Plan
    block_ms = (64, 128, 192)
    block_n_step = MMA_K

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        return check_wgmma(gpu)

    def check_plan(self, plan: Plan, gpu: Gpu) -> str | None:
        return check_stage_count(plan.stages, MAX_STAGES) or super().check_plan(plan, gpu)

    def softmax_instructions(self, plan: Plan) -> float:
        return cost.softmax_instructions(plan)
