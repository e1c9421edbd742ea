"""The public functions that build one kernel, list its configs and estimate its time."""

import os
from collections.abc import Mapping
from typing import Any

from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.build import build_kernel
from tcsched._kernels.configs.complete import complete_config
from tcsched._kernels.configs.estimate import estimate_config
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.toolchain.choice import choose_cuda
from tcsched._runtime.arguments import require_extents_in_shapes
from tcsched._runtime.call import CallableKernel
from tcsched._runtime.kernel import Config
from tcsched._search.log.audit import gpu_for_log
from tcsched._search.strategy.choice import choose
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import as_workload


def build(
    spec: str,
    gpu: Any = "a100",
    config: Mapping[str, Any] | None = None,
    log: str | os.PathLike[str] | None = None,
    *,
    cuda: int | None = None,
) -> CallableKernel:
    """Compile one workload for one GPU. No GPU is needed to build.

    A `config` may be partial, and is completed from the template's defaults. Without one, the config comes from `log`,
    the shipped logs or the cost model, and `kernel.origin` says which.

    `cuda` is 12 or 13. By default it is `TCSCHED_CUDA`, or else what this machine's driver needs.
    """
    workload, target = as_workload(spec), gpu_for_log(gpu, log)
    require_extents_in_shapes(workload)
    cuda = choose_cuda(cuda, target.arch)
    if config is None:
        choice = choose(workload, target, log)
        complete, origin = choice.config, choice.origin
    else:
        complete, origin = complete_config(workload, target, config), "given" if config else "default"
    return CallableKernel(**vars(build_kernel(workload, target, complete, origin, cuda)))


def estimate(spec: str | Workload, gpu: Any, config: Mapping[str, Any] | None = None) -> float:
    """The cost model's estimate, in seconds, for one call of a kernel. It needs no compiler and no GPU.

    The config is chosen, or completed, as `build` does it. A GEMM config that no template accepts, such as one with a
    96-row tile or a single stage, is priced as a kernel of that tiling. One that needs more shared memory or threads
    than the GPU has is refused.
    """
    workload, target = as_workload(spec), resolve_gpu(gpu)
    return estimate_config(workload, target, choose(workload, target).config if config is None else config)


def space(spec: str, gpu: Any = "a100") -> list[Config]:
    """The legal configs that the tuner searches for this workload, of every template that applies."""
    return legal_configs(as_workload(spec), resolve_gpu(gpu))
