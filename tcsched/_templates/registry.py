"""The templates, by name, the most preferred first. Outside its own folder, a template is named only here."""

from tcsched._errors import IllegalConfig, unknown
from tcsched._templates.base import Template
from tcsched._templates.flash.rules import FlashTemplate
from tcsched._templates.grouped.rules import GroupedTemplate
from tcsched._templates.mma.rules import MmaTemplate
from tcsched._templates.tcgen05.rules import Tcgen05Template
from tcsched._templates.wgmma.rules import WgmmaTemplate
from tcsched._templates.wmma.rules import WmmaTemplate
from tcsched._workloads.records import Workload

_WGMMA, _MMA, _WMMA = WgmmaTemplate(), MmaTemplate(), WmmaTemplate()

TEMPLATES: dict[str, Template] = {
    template.name: template
    for template in sorted(
        [Tcgen05Template(), _WGMMA, _MMA, FlashTemplate(), GroupedTemplate(), _WMMA],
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
