"""The cost model's time for a library's calls, from its manifest."""

from collections.abc import Mapping, Sequence

from tcsched._base.sizes import evaluate
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.complete import as_logged
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._kernels.cost.fallback import fallback_seconds
from tcsched._kernels.cost.overlap import overlap_seconds
from tcsched._runtime.model.manifest import Call, Manifest
from tcsched._runtime.model.usage import extents_of, launches_a_step, launches_of, steps_of, variant_of
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import as_workload


def workload_of(manifest: Manifest, call: Call, sizes: Mapping[str, int]) -> Workload:
    """Of a tensor-core call, with its extents at these sizes as the typical ones."""
    return as_workload(variant_of(manifest, call, sizes)["workload"]).resized(**extents_of(call, sizes))


def call_seconds(manifest: Manifest, call: Call, sizes: Mapping[str, int], gpu: Gpu) -> float:
    """Alone, with no overlap, in all its steps. The call must launch something at these sizes."""
    if call.schedule:
        moved, flops = (evaluate(each, sizes) for each in (call.moved_bytes, call.flops))
        seconds = fallback_seconds(gpu, launches_a_step(manifest, call, sizes), moved, flops, call.schedule)
    else:
        config = as_logged(variant_of(manifest, call, sizes)["config"])
        seconds = estimate_seconds(workload_of(manifest, call, sizes), gpu, config)
    return seconds * steps_of(call, sizes)


def overlapped_launches(manifest: Manifest, calls: Sequence[Call], sizes: Mapping[str, int]) -> int:
    """Those that could start before the one ahead of them has ended."""
    return sum(launches_of(manifest, call, sizes) for call in calls if call.schedule != "plain")


def saved_by_overlap(manifest: Manifest, gpu: Gpu, launches: int) -> float:
    return overlap_seconds(gpu, max(launches - 1, 0)) if manifest.programmatic else 0.0
