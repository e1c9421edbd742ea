"""The configs worth trying for a workload."""

from collections.abc import Sequence

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.space_files import Space, load_spaces
from tcsched._runtime.kernel import Config
from tcsched._workloads.legality import require_legal
from tcsched._workloads.records import Workload


def legal_configs(workload: Workload, gpu: Gpu, spaces: Sequence[Space] | None = None) -> list[Config]:
    """Every config of `spaces`, by default the shipped ones, for this workload. The order never varies."""
    require_legal(workload, gpu)
    configs: list[Config] = []
    for space in load_spaces() if spaces is None else spaces:
        if space.template.accepts(workload) and space.template.why_not(workload, gpu) is None:
            configs += space.template.configs(workload, gpu, space.values[workload.dtype])
    return configs
