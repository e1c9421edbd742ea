"""`tcsched.estimate`: the time of any config that fits a GPU, whether or not a template can build it."""

from collections.abc import Mapping
from typing import Any

from tcsched._configs.complete import complete_config, complete_under
from tcsched._configs.rules import TemplateRules, accumulator_registers
from tcsched._configs.templates import TEMPLATES, rules_of
from tcsched._cost.kernels import describe_tilings
from tcsched._cost.model import estimate_seconds, shipped_model
from tcsched._errors import IllegalConfig
from tcsched._gpus import Gpu, resolve_gpu
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import as_workload

_PLAIN_WORKLOAD = Matmul(m=256, n=256, k=256)  # if a template declines this, it is the GPU that it declines
_REGISTERS_BESIDE_SUMS = 64


def estimate(spec: str | Workload, gpu: Any, config: Mapping[str, Any] | None = None) -> float:
    """The cost model's estimate, in seconds, for one call of a kernel. It needs no compiler and no GPU.

    A partial config is completed as `tcsched.build` completes it. A config that no template accepts, such as one with a
    96-row tile or a single stage, is priced as a kernel of that tiling. One that needs more shared memory or threads
    than the GPU has is refused.
    """
    workload, gpu = as_workload(spec), resolve_gpu(gpu)
    try:
        return estimate_seconds(workload, gpu, complete_config(workload, gpu, config))
    except IllegalConfig:
        if not isinstance(config, Mapping):
            raise
    rules = _AnyTiling(rules_of(config["template"]) if "template" in config else _most_general_template(gpu))
    tiling = complete_under(rules, workload, gpu, config)
    return float(shipped_model().simulate(describe_tilings(workload, gpu, [tiling]), gpu).seconds[0])


def _most_general_template(gpu: Gpu) -> TemplateRules:
    mma = TEMPLATES["mma"]
    return TEMPLATES["wmma"] if mma.why_not(view_of(_PLAIN_WORKLOAD), gpu) else mma


class _AnyTiling(TemplateRules):
    """A template's rules, less all that a kernel written in its manner could do without."""

    def __init__(self, template: TemplateRules) -> None:
        self._template = template
        vars(self).update(name=template.name, keys=template.keys)

    def why_not(self, view: GemmView, gpu: Gpu) -> str | None:
        return self._template.why_not(view_of(_PLAIN_WORKLOAD), gpu)

    def tiling_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        return None

    def block_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        """Sums that overflow the registers make a kernel slow, not impossible."""
        is_the_templates_own = self._template.tiling_fault(view, gpu, config) is None
        return (self._template if is_the_templates_own else self).size_fault(view, gpu, config)

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return config["stages"] * (config["block_m"] + config["block_n"]) * config["block_k"] * view.a.itemsize

    def registers(self, view: GemmView, config: Config) -> int:
        return accumulator_registers(view, config) + _REGISTERS_BESIDE_SUMS
