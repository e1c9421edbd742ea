"""The templates, by name, the most preferred first."""

from tcsched._configs.mma import MmaRules
from tcsched._configs.rules import TemplateRules
from tcsched._configs.wgmma import WgmmaRules
from tcsched._configs.wmma import WmmaRules
from tcsched._errors import IllegalConfig, unknown

TEMPLATES: dict[str, TemplateRules] = {
    rules.name: rules for rules in sorted([WgmmaRules(), MmaRules(), WmmaRules()], key=lambda rules: -rules.priority)
}


def rules_of(name: object) -> TemplateRules:
    if not isinstance(name, str) or name not in TEMPLATES:
        raise IllegalConfig(unknown("template", name, TEMPLATES))
    return TEMPLATES[name]
