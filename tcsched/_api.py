"""The public functions that build one kernel and list its configs."""

import os
from collections.abc import Mapping
from typing import Any

from tcsched._build import build_kernel
from tcsched._configs.complete import complete_config
from tcsched._configs.space import legal_configs
from tcsched._gpus import resolve_gpu
from tcsched._log.audit import gpu_for_log
from tcsched._runtime.kernel import Config, Kernel
from tcsched._strategy.choice import choose
from tcsched._workloads.spec import as_workload


def build(
    spec: str,
    gpu: Any = "a100",
    config: Mapping[str, Any] | None = None,
    log: str | os.PathLike[str] | None = None,
) -> Kernel:
    """Compile one workload for one GPU. No GPU is needed to build.

    A `config` may be partial, and is completed from the template's defaults. Without one, the config comes from `log`,
    the shipped logs or the cost model, and `kernel.origin` says which.
    """
    workload, target = as_workload(spec), gpu_for_log(gpu, log)
    if config is not None:
        return build_kernel(
            workload, target, complete_config(workload, target, config), "given" if config else "default"
        )
    choice = choose(workload, target, log)
    return build_kernel(workload, target, choice.config, choice.origin)


def space(spec: str, gpu: Any = "a100") -> list[Config]:
    """The legal configs that the tuner searches for this workload, of every template that applies."""
    return legal_configs(as_workload(spec), resolve_gpu(gpu))
