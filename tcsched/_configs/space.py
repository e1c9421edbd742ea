"""The configs worth trying for a workload: legal, unlikely to spill, and not absurd for its shape."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tcsched._configs.rules import TemplateRules, k_tiles_per_split, output_tiles
from tcsched._configs.space_files import Space, load_spaces
from tcsched._gpus import Gpu
from tcsched._legality import require_legal
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import Workload
from tcsched._workloads.sizes import ceil_div

# Splitting pays only while SMs would be idle, and while each part still has a pipeline's worth of work.
_MOST_BLOCKS_PER_SM_WHEN_SPLIT = 4
_LEAST_K_TILES_WHEN_SPLIT = 2


def legal_configs(workload: Workload, gpu: Gpu, spaces: Sequence[Space] | None = None) -> list[Config]:
    """Every config of `spaces`, by default the shipped ones, for this workload. The order never varies."""
    require_legal(workload, gpu)
    view = view_of(workload)
    configs: list[Config] = []
    for space in load_spaces() if spaces is None else spaces:
        if space.rules.why_not(view, gpu) is None:
            configs += _offered(space.rules, values_for_shape(space.values[workload.dtype], view), view, gpu)
    return configs


def values_for_shape(values: Mapping[str, tuple[int, ...]], view: GemmView) -> dict[str, tuple[int, ...]]:
    """Drop the tile sizes beyond the first power of two that covers the shape."""
    narrowed = dict(values)
    for key, extent in zip(("block_m", "block_n", "block_k"), view.shape[1:], strict=True):
        cover = max(1 << (extent - 1).bit_length(), values[key][0])
        narrowed[key] = tuple(size for size in values[key] if size <= cover)
    return narrowed


def fits_registers(rules: TemplateRules, view: GemmView, config: Config) -> bool:
    return rules.registers(view, config) <= rules.register_budget(config)


def split_pays(view: GemmView, gpu: Gpu, config: Config) -> bool:
    split, each = config["split_k"], k_tiles_per_split(view, config)
    return split == 1 or (
        output_tiles(view, config) * split <= _MOST_BLOCKS_PER_SM_WHEN_SPLIT * gpu.sms
        and each >= _LEAST_K_TILES_WHEN_SPLIT
        and each * (split - 1) < ceil_div(view.shape[-1], config["block_k"])
    )


def _offered(rules: TemplateRules, values: Mapping[str, tuple[int, ...]], view: GemmView, gpu: Gpu) -> Iterator[Config]:
    # Registers do not depend on the last two keys, so they are counted once for all of those.
    tile_keys = [key for key in rules.keys if key not in ("stages", "split_k")]
    for tile in itertools.product(*(values[key] for key in tile_keys)):
        base = {"template": rules.name, **dict.fromkeys(rules.keys, 1), **dict(zip(tile_keys, tile, strict=True))}
        staged = [{**base, "stages": stages} for stages in values["stages"]]
        staged = [config for config in staged if rules.block_fault(view, gpu, config) is None]
        if not staged or not fits_registers(rules, view, staged[0]):
            continue
        for split in values["split_k"]:
            first = {**staged[0], "split_k": split}
            if rules.grid_fault(view, first) is None and split_pays(view, gpu, first):
                yield from ({**config, "split_k": split} for config in staged)
