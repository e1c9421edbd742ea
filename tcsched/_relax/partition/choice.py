"""The pass that chooses a config for each workload of a model, or leaves it to the fallback."""

import tvm

from tcsched._errors import IllegalWorkload
from tcsched._relax.compilation import Compilation
from tcsched._relax.partition.sites import Placement, Site, find_sites
from tcsched._strategy.choice import Choice, choose
from tcsched._workloads.records import Workload


def choose_configs(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    chosen: dict[Workload, Choice] = {}
    compilation.placements = [_place(site, compilation, chosen) for site in find_sites(mod, compilation.gpu)]
    return mod


def _place(site: Site, compilation: Compilation, chosen: dict[Workload, Choice]) -> Placement:
    if site.declined:
        return Placement(site, {}, site.declined)
    new = [workload for workload in site.workloads if workload not in chosen]
    try:
        chosen.update({workload: choose(workload, compilation.gpu, compilation.log) for workload in new})
    except IllegalWorkload as error:
        return Placement(site, {}, str(error))
    return Placement(site, {workload: chosen[workload] for workload in site.workloads}, None)
