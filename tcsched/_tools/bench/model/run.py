"""Benchmarking one library: on this machine's GPU if that can run it, and otherwise by the cost model."""

import collections
import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused
from tcsched._base.sizes import evaluate
from tcsched._compiler.estimate import call_seconds, overlapped_launches, saved_by_overlap, workload_of
from tcsched._compiler.frontend.profiles import given_sizes
from tcsched._cuda.driver import LocalDevice, local_device
from tcsched._cuda.gpus import GPUS, Gpu, describe_local, is_named, resolve_gpu
from tcsched._kernels.configs.complete import as_logged
from tcsched._kernels.cost.fallback import peak_flops_per_s
from tcsched._runtime.model.checkpoint import require_weights_if_apart
from tcsched._runtime.model.manifest import Call, Manifest, read_manifest
from tcsched._runtime.model.samples import sample_inputs
from tcsched._runtime.model.usage import (
    launches_of,
    memory_of,
    steps_of,
    typical_sizes,
    variant_of,
)
from tcsched._runtime.serve.arguments import check_sizes
from tcsched._runtime.serve.emulated import emulated_gpu
from tcsched._runtime.serve.model import why_no_gpu
from tcsched._runtime.timing import Timing
from tcsched._search.log.record import MEASURED
from tcsched._search.strategy.choice import FALLBACK
from tcsched._tools.bench.model.measure import measure_model
from tcsched._tools.bench.results import LaunchRow, ModelResults, WholeModel, provenance
from tcsched._tools.bench.roofline import Roofline, roofline_of


class ModelBenchmark:
    """`header` has no times, and is known before anything runs."""

    def __init__(
        self, path: Path, gpu: Any, shapes: Mapping[str, Any] | Sequence[str], weights: Path | None = None
    ) -> None:
        """A library whose weights are apart needs them to be measured, but not to be estimated."""
        self._path, self._weights = path, weights
        self._manifest = manifest = read_manifest(path)
        self._sizes = sizes = typical_sizes(manifest, given_sizes(manifest, shapes))
        check_sizes(manifest, sizes)
        self._gpu = built_for = _gpu_for(manifest, gpu)
        found = _device_for(manifest)
        device = None if isinstance(found, str) else found
        if device or weights:
            require_weights_if_apart(path, manifest, weights)
        if device:
            self._gpu = describe_local(device)
        elif manifest.weight_bytes is None:
            raise Refused(
                f"{str(path)!r} is from an earlier release, and does not describe its launches. Compile it again for "
                f"estimates. It cannot be measured here: {found}"
            )
        inputs = (
            replace(each, shape=tuple(axis if isinstance(axis, int) else sizes.get(axis or "", 1) for axis in shape))
            for each in manifest.inputs
            for shape in [each.shape or ()]
        )
        self.header = ModelResults(
            gpu=built_for.name,
            note=f"Measured on the {device.name}, with inputs and outputs on the GPU. Each launch was then timed alone."
            if device
            else f"Every time is the cost model's estimate, and the latency is their sum, less any overlap: {found}",
            dram_gb_per_s=self._gpu.dram_gb_per_s,
            **provenance(device),
            model=WholeModel(path=str(path), inputs=list(map(str, inputs)), sizes=sizes),
            ops=(),
        )

    def run(self) -> ModelResults:
        rows, figures = self._measured() if self.header.timing == MEASURED else self._estimated()
        total = sum(row.seconds for row in rows)
        rows = [replace(row, position=at, share=row.seconds / total) for at, row in enumerate(rows, start=1)]
        described = all(row.launches is not None for row in rows)
        launches = sum(row.launches or 0 for row in rows) if described else None
        model = replace(self.header.model, launches=launches, **figures)
        return replace(self.header, model=model, ops=tuple(sorted(rows, key=lambda row: -row.seconds)))

    def _row(self, call: Call, timing: Timing | None) -> LaunchRow:
        """Without a timing, the time is estimated. A call in a loop counts for all its steps."""
        manifest, sizes, gpu = self._manifest, self._sizes, self._gpu
        launches, steps = launches_of(manifest, call, sizes), max(steps_of(call, sizes), 1)
        if call.schedule:
            moved, flops = (evaluate(each, sizes) for each in (call.moved_bytes, call.flops))
            name, config, accumulate = f"{call.schedule}: {', '.join(call.operators)}", None, None
            roofline = Roofline(flops, moved, peak_flops_per_s(gpu), gpu.dram_gb_per_s * 1e9)
        else:
            variant = variant_of(manifest, call, sizes)
            workload = workload_of(manifest, call, sizes)
            name, config, accumulate = str(workload), as_logged(variant["config"]), workload.accumulate
            roofline = roofline_of(workload, gpu)
        seconds = timing.seconds * steps if timing else call_seconds(manifest, call, sizes, gpu)
        return LaunchRow(
            workload=name,
            layers=call.layers,
            launches=launches,
            implementation=config["template"] if config else FALLBACK,
            config=config,
            seconds=seconds,
            spread=timing.spread if timing else None,
            accumulate=accumulate,
            **roofline.fields(gpu, seconds / steps),
        )

    def _calls(self) -> list[Call]:
        return [call for call in self._manifest.calls if launches_of(self._manifest, call, self._sizes)]

    def _estimated(self) -> tuple[list[LaunchRow], dict[str, Any]]:
        rows = [self._row(call, None) for call in self._calls()]
        launches = overlapped_launches(self._manifest, self._calls(), self._sizes)
        seconds = sum(row.seconds for row in rows) - saved_by_overlap(self._manifest, self._gpu, launches)
        memory = memory_of(self._manifest, self._sizes)
        return rows, {"seconds": seconds, "calls_per_second": 1 / seconds if rows else None, "memory": memory}

    def _measured(self) -> tuple[list[LaunchRow], dict[str, Any]]:
        inputs = sample_inputs(self._manifest, self._sizes)
        figures, functions = measure_model(self._path, self._manifest, inputs, self._sizes, self._weights)
        waiting: dict[str, collections.deque[Call]] = collections.defaultdict(collections.deque)
        # The inputs may take a branch that an estimate leaves out.
        for call in (*self._calls(), *(replace(each, when=1) for each in self._manifest.calls if each.when == 0)):
            waiting[call.function].append(call)
        rows = [
            self._row(waiting[name].popleft(), timing)
            if waiting[name]
            else LaunchRow(workload=name, seconds=timing.seconds, spread=timing.spread)
            for name, timing in functions
            if timing.seconds > 0
        ]
        return rows, figures


def _gpu_for(manifest: Manifest, given: Any) -> Gpu:
    is_own = given is None or (isinstance(given, str) and given not in GPUS and is_named(manifest.gpu, given))
    gpu = emulated_gpu(manifest) if is_own else resolve_gpu(given)
    if gpu.arch != manifest.arch:
        raise Refused(f"the model is compiled for {manifest.arch}, and {gpu} is {gpu.arch}. Leave --gpu out.")
    return gpu


def _device_for(manifest: Manifest) -> LocalDevice | str:
    """This machine's GPU if it can time the model, or else the reason why not."""
    if manifest.machine != platform.machine():
        return f"the library is for an {manifest.machine} host."
    if reason := why_no_gpu(manifest.arch):
        return reason
    device = local_device()
    return f"the {device.name} gives no times." if device.is_mock else device
