"""The cost model's times for complete configs."""

from collections.abc import Callable, Sequence

import numpy as np

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.model import shipped_model
from tcsched._kernels.templates.base import Template
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.registry import TEMPLATES, templates_for
from tcsched._runtime.kernel import Config
from tcsched._workloads.records import Workload


def rank(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> np.ndarray:
    """The estimated seconds of each config, in the order given."""
    return shipped_model().simulate(describe_kernels(workload, gpu, configs), gpu).seconds


def estimate_seconds(workload: Workload, gpu: Gpu, config: Config) -> float:
    return float(rank(workload, gpu, [config])[0])


def describe_kernels(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    """The kernels that our templates make of these configs."""
    return _by_template(workload, configs, lambda template, own: template.cost_traits(workload, gpu, own))


def describe_tilings(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    """GEMM kernels written in each template's manner, with any tile: a library's, or one that no template accepts."""

    def traits(template: Template, own: list[Config]) -> Kernels:
        assert isinstance(template, GemmTemplate)
        return template.tiling_traits(template.view(workload), gpu, own)

    return _by_template(workload, configs, traits)


def _by_template(
    workload: Workload, configs: Sequence[Config], traits: Callable[[Template, list[Config]], Kernels]
) -> Kernels:
    indices: dict[str, list[int]] = {}
    for index, config in enumerate(configs):
        indices.setdefault(config["template"], []).append(index)
    if len(indices) <= 1:
        return traits(TEMPLATES[next(iter(indices))] if indices else templates_for(workload)[0], list(configs))
    tables = [traits(TEMPLATES[name], [configs[index] for index in own]) for name, own in indices.items()]
    return Kernels.joined(tables).take(np.argsort(np.concatenate(list(indices.values()))))
