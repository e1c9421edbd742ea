"""Checking a given config, and filling in what it leaves out."""

import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

from tcsched._configs.rules import TemplateRules, output_tiles
from tcsched._configs.space import fits_registers, split_pays, values_for_shape
from tcsched._configs.space_files import MAX_KNOB, is_knob_value, shipped_space
from tcsched._configs.templates import TEMPLATES, rules_of
from tcsched._errors import IllegalConfig, unknown
from tcsched._gpus import Gpu
from tcsched._legality import require_legal
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import Workload

# Below this, a smaller tile loses more in traffic than it gains in busy SMs.
_SMALLEST_TILE_TO_FILL_SMS = 64


def complete_config(workload: Workload, gpu: Gpu, partial: Mapping[str, Any] | None = None) -> Config:
    """The legal config with the given values that is otherwise nearest the defaults. It may lie outside the space."""
    require_legal(workload, gpu)
    if not isinstance(partial, Mapping | None):
        raise IllegalConfig(f"a config is a dict, such as {{'block_m': 128}}, not {partial!r}.")
    given = _checked_values(partial or {})
    view = view_of(workload)
    if partial and "template" in partial:
        candidates = [rules_of(partial["template"])]
    else:
        candidates = [rules for rules in TEMPLATES.values() if rules.why_not(view, gpu) is None]
    errors = []
    for rules in candidates:
        try:
            return _completed(rules, view, gpu, given)
        except IllegalConfig as error:
            errors.append(error)
    raise errors[0]


def complete_under(rules: TemplateRules, workload: Workload, gpu: Gpu, partial: Mapping[str, Any]) -> Config:
    """As `complete_config`, under rules other than a template's own."""
    return _completed(rules, view_of(workload), gpu, _checked_values(partial))


def describe(config: Mapping[str, Any]) -> str:
    """A config in a few characters, for tables and messages: `mma 128x128x32 w2x2 s3`."""
    text = "{template} {block_m}x{block_n}x{block_k} w{warps_m}x{warps_n} s{stages}".format_map(config)
    shown = ("template", "block_m", "block_n", "block_k", "warps_m", "warps_n", "stages")
    others = (f" {key}={value}" for key, value in config.items() if key not in shown and (key, value) != ("split_k", 1))
    return text + "".join(others)


def _checked_values(partial: Mapping[str, Any]) -> dict[str, int]:
    given = {}
    for key, value in partial.items():
        if key != "template":
            whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if not (whole and is_knob_value(int(value))):
                raise IllegalConfig(f"{key}={value!r} must be a whole number from 1 to {MAX_KNOB}.")
            given[key] = int(value)
    return given


def _completed(rules: TemplateRules, view: GemmView, gpu: Gpu, given: dict[str, int]) -> Config:
    for key in given:
        if key not in rules.keys:
            raise IllegalConfig(unknown(f"{rules.name} config key", key, rules.keys))
    if reason := rules.why_not(view, gpu):
        raise IllegalConfig(reason)
    space, dtype = shipped_space(rules.name), view.workload.dtype
    shaped = values_for_shape(space.values[dtype], view)
    wanted = _default_for_shape({**space.defaults[dtype], **given}, shaped, given, view, gpu)
    values = {**space.values[dtype], "split_k": (1,), **{key: (value,) for key, value in given.items()}}

    def distance(choice: tuple[int, ...]) -> float:
        # The tile matters most, so the other keys give way first.
        pairs = zip(rules.keys, choice, strict=True)
        return sum(abs(math.log2(value / wanted[key])) * (3 if key.startswith("block") else 1) for key, value in pairs)

    choices = sorted(itertools.product(*(values[key] for key in rules.keys)), key=distance)
    configs = ({"template": rules.name, **dict(zip(rules.keys, choice, strict=True))} for choice in choices)
    nearest = next(configs)
    may_spill = None
    for config in itertools.chain([nearest], configs):
        if rules.fault(view, gpu, config) is None:
            if fits_registers(rules, view, config):
                return config if "split_k" in given else _with_split(rules, config, shaped["split_k"], view, gpu)
            may_spill = may_spill or config
    if may_spill is None:
        raise IllegalConfig(f"the config {describe(nearest)} is refused: {rules.fault(view, gpu, nearest)}")
    return may_spill


def _default_for_shape(
    default: dict[str, int], values: Mapping[str, tuple[int, ...]], given: Mapping[str, int], view: GemmView, gpu: Gpu
) -> dict[str, int]:
    """Shrink the default tile to the shape, and then until it gives every SM a block."""
    for key in ("block_m", "block_n", "block_k"):
        if key not in given:
            default[key] = min(default[key], values[key][-1])
    while output_tiles(view, default) < gpu.sms:
        shrinkable = [key for key in ("block_n", "block_m") if key not in given]
        shrinkable = [key for key in shrinkable if default[key] >= 2 * _SMALLEST_TILE_TO_FILL_SMS]
        if not shrinkable:
            break
        default[max(shrinkable, key=default.__getitem__)] //= 2
    return default


def _with_split(rules: TemplateRules, config: Config, splits: tuple[int, ...], view: GemmView, gpu: Gpu) -> Config:
    """Split the reduction as far as it takes to give every SM a block, if the parts stay long enough to pipeline."""
    for split in splits:
        candidate = {**config, "split_k": split}
        long_enough = view.shape[-1] >= split * config["block_k"] * 2 * config["stages"]
        idle_sms = output_tiles(view, config) * config["split_k"] < gpu.sms
        if idle_sms and long_enough and not rules.grid_fault(view, candidate) and split_pays(view, gpu, candidate):
            config = candidate
    return config
