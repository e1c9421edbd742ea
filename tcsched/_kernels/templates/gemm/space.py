"""Choosing among a GEMM template's configs without a cost model: those worth trying, and the default."""

import itertools
from collections.abc import Iterator

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.base import Knobs, KnobValues
from tcsched._kernels.templates.checks import split_pays
from tcsched._kernels.templates.gemm.conv_maps import why_not_by_tma
from tcsched._kernels.templates.gemm.grid import output_tiles
from tcsched._kernels.templates.gemm.rules import GemmRules
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.pixel_boxes import GATHER
from tcsched._workloads.gemm.views import GemmView

# Below this, a smaller tile loses more in traffic than it gains in busy SMs.
_SMALLEST_TILE_TO_FILL_SMS = 64


def configs_worth_trying(rules: GemmRules, view: GemmView, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
    values = _values_for_shape(space, view)
    # Registers do not depend on the stages or the split, so they are counted once for all of those.
    tile_keys = [key for key in rules.keys if key not in ("stages", "split_k")]
    for tile in itertools.product(*(values[key] for key in tile_keys)):
        base = {"template": rules.name, **dict.fromkeys(rules.keys, 1), **dict(zip(tile_keys, tile, strict=True))}
        if rules.check_knobs(base) or not rules.suits_shape(view, gpu, base):
            continue
        staged = [{**base, "stages": stages} for stages in values["stages"]]
        staged = [config for config in staged if rules.check_block(view, gpu, config) is None]
        if not staged or not rules.fits_registers(view.workload, staged[0]):
            continue
        for split in values["split_k"]:
            if _split_pays(rules, view, gpu, {**staged[0], "split_k": split}):
                yield from ({**config, "split_k": split} for config in staged)


def nearest_config(
    rules: GemmRules, view: GemmView, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs
) -> Config:
    shaped = _values_for_shape(space, view)
    wanted = _default_for_shape({**defaults, **given}, shaped, given, view, gpu)
    config = rules.nearest_legal(view.workload, gpu, {**space, "split_k": (1,)}, given, wanted)
    if "split_k" in given or not rules.fits_registers(view.workload, config):
        return config
    return _with_split(rules, config, shaped["split_k"], view, gpu)


def describe_tiling(config: Config, unremarkable: Knobs) -> str:
    """As `mma 128x128x32 w2x2 s3`, and then each other knob that is not at its `unremarkable` value."""
    text = "{template} {block_m}x{block_n}x{block_k} w{warps_m}x{warps_n} s{stages}".format_map(config)
    shown = ("template", "block_m", "block_n", "block_k", "warps_m", "warps_n", "stages")
    hidden = {"split_k": 1, **unremarkable}
    return text + "".join(
        f" {key}={value}" for key, value in config.items() if key not in shown and hidden.get(key) != value
    )


def _values_for_shape(values: KnobValues, view: GemmView) -> dict[str, tuple[int, ...]]:
    """Drop the tile sizes beyond the first power of two that covers the shape, and a copy that it does not allow."""
    narrowed = dict(values)
    for key, extent in zip(("block_m", "block_n", "block_k"), view.shape[1:], strict=True):
        cover = max(1 << (extent - 1).bit_length(), values[key][0])
        narrowed[key] = tuple(size for size in values[key] if size <= cover)
    if "window_copy" in values and why_not_by_tma(view):
        narrowed["window_copy"] = (GATHER,)
    return narrowed


def _split_pays(rules: GemmRules, view: GemmView, gpu: Gpu, config: Config) -> bool:
    tiles, k_tiles = output_tiles(view, config), ceil_div(view.shape[-1], config["block_k"])
    reason = rules.check_knobs(config) or rules.check_grid(view, config)
    return reason is None and split_pays(config["split_k"], tiles, k_tiles, gpu)


def _default_for_shape(
    default: dict[str, int], values: KnobValues, given: Knobs, view: GemmView, gpu: Gpu
) -> dict[str, int]:
    """Shrink the default tile to the shape, and then until it gives every SM a block."""
    for key in ("block_m", "block_n", "block_k"):
        if key not in given:
            default[key] = min(default[key], values[key][-1])
    while output_tiles(view, {**default, "window_copy": GATHER}) < gpu.sms:  # the given values are not checked yet
        shrinkable = [key for key in ("block_n", "block_m") if key not in given]
        shrinkable = [key for key in shrinkable if default[key] >= 2 * _SMALLEST_TILE_TO_FILL_SMS]
        if not shrinkable:
            break
        default[max(shrinkable, key=default.__getitem__)] //= 2
    return default


def _with_split(rules: GemmRules, config: Config, splits: tuple[int, ...], view: GemmView, gpu: Gpu) -> Config:
    """Split K as far as it takes to give every SM a block, if the parts stay long enough to pipeline."""
    for split in splits:
        candidate = {**config, "split_k": split}
        long_enough = view.shape[-1] >= split * config["block_k"] * 2 * config["stages"]
        idle_sms = output_tiles(view, config) * config["split_k"] < gpu.sms
        if idle_sms and long_enough and _split_pays(rules, view, gpu, candidate):
            config = candidate
    return config
