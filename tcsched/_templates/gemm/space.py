"""Choosing among a GEMM template's configs without a cost model: those worth trying, and the default."""

import itertools
import math
from collections.abc import Iterator

from tcsched._errors import IllegalConfig
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Knobs, KnobValues
from tcsched._templates.gemm.grid import k_tiles_per_split, output_tiles
from tcsched._templates.gemm.rules import GemmRules
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import ceil_div

# Splitting pays only while SMs would be idle, and while each part still has a pipeline's worth of work.
_MOST_BLOCKS_PER_SM_WHEN_SPLIT = 4
_LEAST_K_TILES_WHEN_SPLIT = 2
# Below this, a smaller tile loses more in traffic than it gains in busy SMs.
_SMALLEST_TILE_TO_FILL_SMS = 64


def configs_worth_trying(rules: GemmRules, view: GemmView, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
    values = _values_for_shape(space, view)
    # Registers do not depend on the stages or the split, so they are counted once for all of those.
    tile_keys = [key for key in rules.keys if key not in ("stages", "split_k")]
    for tile in itertools.product(*(values[key] for key in tile_keys)):
        base = {"template": rules.name, **dict.fromkeys(rules.keys, 1), **dict(zip(tile_keys, tile, strict=True))}
        staged = [{**base, "stages": stages} for stages in values["stages"]]
        staged = [config for config in staged if rules.check_block(view, gpu, config) is None]
        if not staged or not rules.fits_registers(view, staged[0]):
            continue
        for split in values["split_k"]:
            first = {**staged[0], "split_k": split}
            if rules.check_grid(view, first) is None and _split_pays(view, gpu, first):
                yield from ({**config, "split_k": split} for config in staged)


def nearest_config(
    rules: GemmRules, view: GemmView, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs
) -> Config:
    shaped = _values_for_shape(space, view)
    wanted = _default_for_shape({**defaults, **given}, shaped, given, view, gpu)
    values = {**space, "split_k": (1,), **{key: (value,) for key, value in given.items()}}

    def distance(choice: tuple[int, ...]) -> float:
        # The tile matters most, so the other keys give way first.
        pairs = zip(rules.keys, choice, strict=True)
        return sum(abs(math.log2(value / wanted[key])) * (3 if key.startswith("block") else 1) for key, value in pairs)

    choices = sorted(itertools.product(*(values[key] for key in rules.keys)), key=distance)
    configs = ({"template": rules.name, **dict(zip(rules.keys, choice, strict=True))} for choice in choices)
    nearest = next(configs)
    may_spill = None
    for config in itertools.chain([nearest], configs):
        if rules.check_kernel(view, gpu, config) is None:
            if rules.fits_registers(view, config):
                return config if "split_k" in given else _with_split(rules, config, shaped["split_k"], view, gpu)
            may_spill = may_spill or config
    if may_spill is None:
        reason = rules.check_kernel(view, gpu, nearest)
        raise IllegalConfig(f"the config {describe_tiling(nearest)} is refused: {reason}")
    return may_spill


def describe_tiling(config: Config, unremarkable: Knobs | None = None) -> str:
    """As `mma 128x128x32 w2x2 s3`, and then each other knob that is not at its `unremarkable` value."""
    text = "{template} {block_m}x{block_n}x{block_k} w{warps_m}x{warps_n} s{stages}".format_map(config)
    shown = ("template", "block_m", "block_n", "block_k", "warps_m", "warps_n", "stages")
    hidden = {"split_k": 1, **(unremarkable or {})}
    return text + "".join(
        f" {key}={value}" for key, value in config.items() if key not in shown and hidden.get(key) != value
    )


def _values_for_shape(values: KnobValues, view: GemmView) -> dict[str, tuple[int, ...]]:
    """Drop the tile sizes beyond the first power of two that covers the shape."""
    narrowed = dict(values)
    for key, extent in zip(("block_m", "block_n", "block_k"), view.shape[1:], strict=True):
        cover = max(1 << (extent - 1).bit_length(), values[key][0])
        narrowed[key] = tuple(size for size in values[key] if size <= cover)
    return narrowed


def _split_pays(view: GemmView, gpu: Gpu, config: Config) -> bool:
    split, each = config["split_k"], k_tiles_per_split(view, config)
    return split == 1 or (
        output_tiles(view, config) * split <= _MOST_BLOCKS_PER_SM_WHEN_SPLIT * gpu.sms
        and each >= _LEAST_K_TILES_WHEN_SPLIT
        and each * (split - 1) < ceil_div(view.shape[-1], config["block_k"])
    )


def _default_for_shape(
    default: dict[str, int], values: KnobValues, given: Knobs, view: GemmView, gpu: Gpu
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


def _with_split(rules: GemmRules, config: Config, splits: tuple[int, ...], view: GemmView, gpu: Gpu) -> Config:
    """Split K as far as it takes to give every SM a block, if the parts stay long enough to pipeline."""
    for split in splits:
        candidate = {**config, "split_k": split}
        long_enough = view.shape[-1] >= split * config["block_k"] * 2 * config["stages"]
        idle_sms = output_tiles(view, config) * config["split_k"] < gpu.sms
        if idle_sms and long_enough and not rules.check_grid(view, candidate) and _split_pays(view, gpu, candidate):
            config = candidate
    return config
