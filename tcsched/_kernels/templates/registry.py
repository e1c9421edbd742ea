"""The templates, by name, the most preferred first. Outside its own folder, a template is named only here."""

from tcsched._base.errors import IllegalConfig, unknown
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.base import Template
from tcsched._kernels.templates.flash.rules import FlashTemplate
from tcsched._kernels.templates.flash_tcgen05.rules import FlashTcgen05Template
from tcsched._kernels.templates.flash_wgmma.rules import FlashWgmmaTemplate
from tcsched._kernels.templates.grouped.rules import GroupedTemplate
from tcsched._kernels.templates.mma.rules import MmaTemplate
from tcsched._kernels.templates.mma_packed.rules import MmaPackedTemplate
from tcsched._kernels.templates.tcgen05.rules import Tcgen05Template
from tcsched._kernels.templates.wgmma.rules import WgmmaTemplate
from tcsched._kernels.templates.wmma.rules import WmmaTemplate
from tcsched._workloads.legality import why_illegal
from tcsched._workloads.records import Workload

_WGMMA, _MMA, _WMMA = WgmmaTemplate(), MmaTemplate(), WmmaTemplate()
_ATTENTION = FlashTemplate(), FlashWgmmaTemplate(), FlashTcgen05Template()

TEMPLATES: dict[str, Template] = {
    template.name: template
    for template in sorted(
        [MmaPackedTemplate(), Tcgen05Template(), _WGMMA, _MMA, *_ATTENTION, GroupedTemplate(), _WMMA],
        key=lambda template: -template.priority,
    )
}
# The one that is an `s_tir.Schedule`, which plain `tvm.compile` can build.
TOPI_TEMPLATE = _WMMA
# These take any GEMM. A tiling that names no template is priced in the manner of the first that the GPU has.
GENERAL_TEMPLATES = (_MMA, _WMMA)


def template_named(name: object) -> Template:
    if not isinstance(name, str) or name not in TEMPLATES:
        raise IllegalConfig(unknown("template", name, TEMPLATES))
    return TEMPLATES[name]


def templates_for(workload: Workload) -> list[Template]:
    return [template for template in TEMPLATES.values() if template.accepts(workload)]


def templates_on(workload: Workload, gpu: Gpu) -> list[Template]:
    """Those that can build this workload for this GPU."""
    if why_illegal(workload, gpu):
        return []
    return [template for template in templates_for(workload) if template.why_not(workload, gpu) is None]
