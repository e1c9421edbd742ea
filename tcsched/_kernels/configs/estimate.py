"""The time of any config that fits a GPU, whether or not a template can build it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tcsched._base.errors import IllegalConfig
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.complete import complete_config, complete_under
from tcsched._kernels.configs.rank import describe_tilings, estimate_seconds
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.model import shipped_model
from tcsched._kernels.templates.gemm.conv_maps import check_window_copy
from tcsched._kernels.templates.gemm.grid import stage_bytes
from tcsched._kernels.templates.gemm.rules import accumulator_registers
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.registry import GENERAL_TEMPLATES, template_named
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import Workload

_PLAIN_WORKLOAD = Matmul(m=256, n=256, k=256)  # if a template declines this, it is the GPU that it declines
_REGISTERS_BESIDE_ACCUMULATOR = 64


def estimate_config(workload: Workload, gpu: Gpu, config: Mapping[str, Any]) -> float:
    """The config may be partial."""
    try:
        return estimate_seconds(workload, gpu, complete_config(workload, gpu, config))
    except IllegalConfig:
        if not isinstance(config, Mapping):
            raise
        template = template_named(config["template"]) if "template" in config else _most_general_template(gpu)
        if not (isinstance(template, GemmTemplate) and template.accepts(workload)):
            raise
    tiling = complete_under(_AnyTiling(template), workload, gpu, config)
    return float(shipped_model().simulate(describe_tilings(workload, gpu, [tiling]), gpu).seconds[0])


def _most_general_template(gpu: Gpu) -> GemmTemplate:
    return next(template for template in GENERAL_TEMPLATES if template.why_not(_PLAIN_WORKLOAD, gpu) is None)


class _AnyTiling(GemmTemplate):
    """Accepts any tiling that fits the GPU, and prices it as `template` would. It is never built."""

    def __init__(self, template: GemmTemplate) -> None:
        self._template = template
        vars(self).update(name=template.name, keys=template.keys, added_knobs=template.added_knobs)
        self.can_widen_first = template.can_widen_first

    def accepts(self, workload: Workload) -> bool:
        return self._template.accepts(workload)

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        return self._template.why_not(_PLAIN_WORKLOAD, gpu)

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        return None

    def check_block(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        """An accumulator that overflows the registers makes a kernel slow, not impossible."""
        if reason := check_window_copy(view, config):
            return reason
        is_the_templates_own = self._template.check_tiling(view, gpu, config) is None
        return (self._template if is_the_templates_own else self).check_resources(view, gpu, config)

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return config["stages"] * stage_bytes(view, config)

    def registers(self, view: GemmView, config: Config) -> int:
        return accumulator_registers(view, config) + _REGISTERS_BESIDE_ACCUMULATOR

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        return self._template.tiling_traits(view, gpu, configs)
