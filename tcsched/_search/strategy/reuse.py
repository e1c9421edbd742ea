"""How well a kernel with run-time extents serves other sizes than those that its config was chosen for."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from tcsched._base.dtypes import itemsize
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.templates.registry import template_named
from tcsched._runtime.kernel import Config
from tcsched._search.log.record import config_key
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import Workload


def seconds_of_kernels(workload: Workload, gpu: Gpu, kernels: Sequence[tuple[Workload, Config]]) -> np.ndarray:
    """The estimate for each, given as its own workload and config, at the extents of `workload`. Infinite if unfit."""
    keys, aligned = [kernel_key(*kernel) for kernel in kernels], pitch_alignments(workload)
    fit = {
        key: config
        for key, (own, config) in dict(zip(keys, kernels, strict=True)).items()
        if pitch_alignments(own) == aligned
        and not template_named(config["template"]).check_config(workload, gpu, config)
    }
    seconds = dict(zip(fit, rank(workload, gpu, list(fit.values())), strict=True)) if fit else {}
    return np.array([seconds.get(key, math.inf) for key in keys])


def kernel_key(workload: Workload, config: Config) -> Hashable:
    """Of two workloads that differ only in their typical extents, one kernel serves both as well if this is equal."""
    return config_key(config), *pitch_alignments(workload).values()


def pitch_keys(workload: Workload) -> list[str]:
    """The extents that are the length of a matrix's rows in memory. A kernel is fast at its typical one's alignment."""
    if not isinstance(workload, Matmul):
        return []
    k_is_pitch = workload.transpose_b or not workload.transpose_a
    return ["n", *"m" * workload.transpose_a, *"k" * k_is_pitch]


def pitch_alignments(workload: Workload) -> dict[str, int]:
    """In bytes, of each such extent that is read at run time."""
    pitches = {key: size * itemsize(workload.dtype) for key, size in workload.extents.items()}
    return {key: math.gcd(pitches[key], VECTOR_BYTES) for key in pitch_keys(workload) if key in pitches}
