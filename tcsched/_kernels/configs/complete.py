"""Checking a given config, and filling in what it leaves out."""

import numbers
from collections.abc import Mapping
from typing import Any

from tcsched._base.errors import IllegalConfig, unknown
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.space_files import MAX_KNOB, is_knob_value, shipped_space
from tcsched._kernels.templates.base import Template
from tcsched._kernels.templates.registry import TEMPLATES, template_named, templates_for
from tcsched._runtime.kernel import Config
from tcsched._workloads.legality import require_legal
from tcsched._workloads.records import Workload


def complete_config(workload: Workload, gpu: Gpu, partial: Mapping[str, Any] | None = None) -> Config:
    """The legal config with the given values that is otherwise nearest the defaults. It may lie outside the space."""
    require_legal(workload, gpu)
    if not isinstance(partial, Mapping | None):
        raise IllegalConfig(f"a config is a dict, such as {{'block_m': 128}}, not {partial!r}.")
    if partial and "template" in partial:
        candidates = [template_named(partial["template"])]
    else:
        accepting = templates_for(workload)
        candidates = [template for template in accepting if template.why_not(workload, gpu) is None] or accepting
    errors = []
    for template in candidates:
        try:
            return complete_under(template, workload, gpu, partial or {})
        except IllegalConfig as error:
            errors.append(error)
    raise errors[0]


def complete_under(template: Template, workload: Workload, gpu: Gpu, partial: Mapping[str, Any]) -> Config:
    given = _checked_values(partial)
    if not template.accepts(workload):
        others = ", ".join(other.name for other in templates_for(workload))
        raise IllegalConfig(f"{template.name} is not a template for {workload.op}, which has: {others}.")
    for key in given:
        if key not in template.keys:
            raise IllegalConfig(unknown(f"{template.name} config key", key, template.keys))
    if reason := template.why_not(workload, gpu):
        raise IllegalConfig(reason)
    space = shipped_space(template.name)
    return template.complete(workload, gpu, given, space.values[workload.dtype], space.defaults[workload.dtype])


def as_logged(config: Mapping[str, Any]) -> Config:
    """A stored config, with the value that it had for each knob that was added since."""
    template = TEMPLATES.get(str(config.get("template")))
    added = template.added_knobs if template else {}
    return {**config, **{key: value for key, value in added.items() if key not in config}}


def describe(config: Mapping[str, Any]) -> str:
    """A config in a few characters, for tables and messages: `mma 128x128x32 w2x2 s3`."""
    template, config = TEMPLATES.get(str(config.get("template"))), as_logged(config)
    if template and all(key in config for key in template.keys):
        return template.describe(config)
    # A log may hold a partial config, or one of a later release.
    return " ".join(str(value) if key == "template" else f"{key}={value}" for key, value in config.items())


def _checked_values(partial: Mapping[str, Any]) -> dict[str, int]:
    given = {}
    for key, value in partial.items():
        if key != "template":
            whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if not (whole and is_knob_value(int(value))):
                raise IllegalConfig(f"{key}={value!r} must be a whole number from 1 to {MAX_KNOB}.")
            given[key] = int(value)
    return given
