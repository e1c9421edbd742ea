"""The pass that chooses a config for each workload of a model, or leaves it to the fallback."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import tvm

from tcsched._base.errors import IllegalWorkload
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.partition.dynamic import AxisRanges, at_profiles, grid_of
from tcsched._compiler.partition.sites import Site, find_sites
from tcsched._compiler.partition.variants import Grid, Variant, divide_sizes, with_gaps_filled
from tcsched._cuda.gpus import Gpu
from tcsched._search.strategy.choice import choose
from tcsched._workloads.records import Workload


def choose_configs(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    mod, sites = find_sites(mod, compilation.gpu)
    ranges, gpu = AxisRanges.of(mod), compilation.gpu

    @functools.cache
    def variants(seeds: tuple[Workload, ...], of_profiles: tuple[Workload, ...], grid: Grid) -> tuple[Variant, ...]:
        choices = {each: choose(each, gpu, compilation.log) for each in with_gaps_filled(seeds, grid, gpu)}
        compilation.choices |= choices
        return divide_sizes({each: choice.config for each, choice in choices.items()}, of_profiles, grid, gpu)

    def with_configs(site: Site) -> Site:
        assert site.match
        of_profiles = at_profiles(site.match, compilation.profiles)
        found = variants(of_profiles or site.workloads, of_profiles, grid_of(site.match, ranges))
        return replace(site, workloads=tuple(each.workload for each in found), variants=found)

    compilation.planned = [_unless_declined(with_configs, site) for site in sites]
    return mod


def sites_to_tune(
    mod: tvm.IRModule, gpu: Gpu, profiles: Sequence[Mapping[str, int]]
) -> tuple[tvm.IRModule, list[Site]]:
    """Each has the workloads of the profiles, or with none, all that `choose_configs` looks up."""
    mod, sites = find_sites(mod, gpu)
    ranges, filled = AxisRanges.of(mod), functools.cache(with_gaps_filled)

    def with_workloads(site: Site) -> Site:
        assert site.match
        of_profiles = tuple(dict.fromkeys(at_profiles(site.match, profiles)))
        return replace(site, workloads=of_profiles or filled(site.workloads, grid_of(site.match, ranges), gpu))

    return mod, [_unless_declined(with_workloads, site) for site in sites]


def _unless_declined(complete: Callable[[Site], Site], site: Site) -> Site:
    """The site is declined if one of its workloads has no config."""
    try:
        return site if site.declined else complete(site)
    except IllegalWorkload as error:
        return replace(site, declined=str(error), macs=0 if site.operator == ATTENTION else site.macs)
