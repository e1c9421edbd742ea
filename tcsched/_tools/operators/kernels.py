"""The kernel for a call. Calls that differ only in their batch or length share a few that read those at run time."""

import functools
import math
from collections.abc import Hashable
from dataclasses import replace

from tcsched._base.dtypes import is_integer
from tcsched._base.locks import ForkSafeLock
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.build import build_kernel
from tcsched._kernels.toolchain.choice import choose_cuda
from tcsched._runtime.kernel import Kernel
from tcsched._search.log.read import Log, LogPath, open_log
from tcsched._search.strategy.choice import choose
from tcsched._search.strategy.registry import shortlist
from tcsched._search.strategy.registry import state as registry_state
from tcsched._search.strategy.reuse import pitch_alignments, pitch_keys, seconds_of_kernels
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.records import Workload

_LENGTHS = {"dense": "m", "batch_matmul": "b m n k", "conv2d": "n h w", "attention": "b seq_q seq_kv"}
_MOST_SIZES_COMPILED_IN = 4
_TOO_SLOW = 1.15  # over a size's own best config, so that it is worth another kernel
_MOST_KERNELS = 6  # of one layer, unless none of them can serve a call
_REMEMBERED_LAYERS = 1024
_BUCKETS_AN_OCTAVE = 2


def kernel_for(workload: Workload, gpu: Gpu, log: "LogPath | None") -> Kernel:
    """`workload` is static. The kernel's may have run-time extents, and other typical values of them."""
    opened, cuda = None if log is None else open_log(log), choose_cuda(None, gpu.arch)
    is_tuned = opened is not None and opened.records_of(workload)
    if is_tuned or any(not each.is_template for each in shortlist(workload, gpu).open):
        choice = choose(workload, gpu, opened)
        return build_kernel(workload, gpu, choice.config, choice.origin, cuda)
    dynamic = _with_run_time_extents(workload)
    return _layer(dynamic.spec_without_extents(), gpu, opened, cuda, registry_state()).kernel_for(dynamic)


def _with_run_time_extents(workload: Workload) -> Workload:
    """A pitch or an image's side costs instructions at run time, so a layer's first few sizes are compiled in."""
    keys = [key for key in _LENGTHS[workload.op].split() if key != "k" or not is_integer(workload.dtype)]
    dynamic = replace(workload, dynamic=tuple(keys))
    costly = {key: size for key, size in dynamic.extents.items() if key in ("h", "w", *pitch_keys(workload))}
    seen, sizes = _sizes_compiled_in(dynamic.spec_without_extents()), tuple(costly.values())
    if len(seen) < _MOST_SIZES_COMPILED_IN:
        seen.add(sizes)
    if sizes in seen:
        return replace(workload, dynamic=tuple(key for key in keys if key not in costly))
    # The kernel for an odd pitch serves every pitch that is not a whole number of vectors.
    ragged = [key for key, nbytes in pitch_alignments(dynamic).items() if nbytes < VECTOR_BYTES]
    return dynamic.resized(**{key: costly[key] | 1 for key in ragged})


@functools.lru_cache(_REMEMBERED_LAYERS)
def _sizes_compiled_in(_spec: str) -> set[tuple[int, ...]]:
    return set()


@functools.lru_cache(_REMEMBERED_LAYERS)
def _layer(_spec: str, gpu: Gpu, log: Log | None, cuda: int, _registry: Hashable) -> "_Layer":
    return _Layer(gpu, log, cuda)


class _Layer:
    """The kernels of workloads that differ only in their run-time extents. Sizes that are close share a bucket."""

    def __init__(self, gpu: Gpu, log: Log | None, cuda: int) -> None:
        self._gpu, self._log, self._cuda = gpu, log, cuda
        self._kernels: list[Kernel] = []
        self._by_bucket: dict[Hashable, Kernel] = {}
        self._lock = ForkSafeLock()

    def kernel_for(self, workload: Workload) -> Kernel:
        steps = (round(_BUCKETS_AN_OCTAVE * math.log2(size)) for size in workload.extents.values())
        bucket = (*steps, *pitch_alignments(workload).values())
        with self._lock:
            if bucket not in self._by_bucket:
                self._by_bucket[bucket] = self._reused_or_built(workload)
            return self._by_bucket[bucket]

    def _reused_or_built(self, workload: Workload) -> Kernel:
        choice = choose(workload, self._gpu, self._log)
        built = [(kernel.workload, kernel.config) for kernel in self._kernels]
        *seconds, best = seconds_of_kernels(workload, self._gpu, [*built, (workload, choice.config)])
        too_slow = _TOO_SLOW * best if len(built) < _MOST_KERNELS else math.inf
        if (fastest := min(seconds, default=math.inf)) < too_slow:
            return self._kernels[seconds.index(fastest)]
        self._kernels.append(build_kernel(workload, self._gpu, choice.config, choice.origin, self._cuda))
        return self._kernels[-1]
