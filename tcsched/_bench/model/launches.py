"""A row for each call in a model's manifest, with the cost model's estimate or a measured time."""

from collections.abc import Mapping

from tcsched._bench.results import LaunchRow
from tcsched._bench.roofline import Roofline, roofline_of
from tcsched._configs.complete import as_logged
from tcsched._configs.rank import estimate_seconds
from tcsched._cost.fallback import fallback_seconds, peak_flops_per_s
from tcsched._gpus import Gpu
from tcsched._model.formulas import value_of
from tcsched._model.manifest import Call, Manifest
from tcsched._model.usage import extents_of, launches_of, variant_of
from tcsched._runtime.timing import Timing
from tcsched._strategy.choice import FALLBACK
from tcsched._workloads.spec import as_workload


def row_of(manifest: Manifest, call: Call, sizes: Mapping[str, int], gpu: Gpu, timing: Timing | None) -> LaunchRow:
    """Without a timing, the time is estimated."""
    launches = launches_of(manifest, call, sizes)
    if call.schedule:
        moved, flops = (value_of(each, sizes) for each in (call.moved_bytes, call.flops))
        name, config, accumulate = f"{call.schedule}: {', '.join(call.operators)}", None, None
        roofline = Roofline(flops, moved, peak_flops_per_s(gpu), gpu.dram_gb_per_s * 1e9)
        seconds = timing.seconds if timing else fallback_seconds(gpu, launches, moved, flops)
    else:
        variant = variant_of(manifest, call, sizes)
        workload = as_workload(variant["workload"]).resized(**extents_of(call, sizes))
        name, config, accumulate = str(workload), as_logged(variant["config"]), workload.accumulate
        roofline = roofline_of(workload, gpu)
        seconds = timing.seconds if timing else estimate_seconds(workload, gpu, config)
    return LaunchRow(
        workload=name,
        layers=call.layers,
        launches=launches,
        implementation=config["template"] if config else FALLBACK,
        config=config,
        seconds=seconds,
        spread=timing.spread if timing else None,
        accumulate=accumulate,
        **roofline.fields(gpu, seconds),
    )
