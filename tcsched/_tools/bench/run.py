"""Checking and timing each workload's kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed
from tcsched._cuda.driver import LocalDevice
from tcsched._cuda.gpus import Gpu, describe_local
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._kernels.toolchain.choice import choose_cuda
from tcsched._runtime.check import check_kernel, large_inputs
from tcsched._runtime.gpu import open_device
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.staged import StagedKernel
from tcsched._runtime.torch_calls import why_no_vendor
from tcsched._runtime.vendor import time_vendor, why_no_torch, without_epilogue
from tcsched._search.log.record import MEASURED
from tcsched._search.strategy.choice import Choice
from tcsched._tools.bench.results import Results, Row, provenance
from tcsched._tools.bench.roofline import roofline_of
from tcsched._tools.inspect.facts import facts_of
from tcsched._tools.inspect.kernels import chosen_kernels, device_for
from tcsched._workloads.records import Workload

_BUDGET_SECONDS = 0.25  # of samples, for each workload and for each library
_CHECK_MACS = 2**28  # a quarter of what `verify` spends


class Benchmark:
    """Built kernels, and the device that will time them. `header` has no rows, and is known before anything runs."""

    def __init__(self, counts: Mapping[Workload, int], gpu: Gpu, log: Path | None, cuda: int | None = None) -> None:
        self._counts, self._log = counts, log
        cuda = choose_cuda(cuda, gpu.arch)
        self._chosen = chosen_kernels(list(self._counts), gpu, log, cuda)
        found = device_for([kernel for _, kernel in self._chosen])
        if isinstance(found, LocalDevice) and found.is_mock:
            found = f"the {found.name} gives no times."
        device = None if isinstance(found, str) else found
        # The roofline is that of the GPU that gives the times.
        self._hardware = describe_local(device) if device else gpu
        self.header = Results(
            gpu=gpu.name,
            note=f"Measured on the {device.name}, with a cold L2 cache."
            if device
            else f"Every time is the cost model's estimate, and the checks ran in the emulator: {found}",
            dram_gb_per_s=self._hardware.dram_gb_per_s,
            **provenance(device, cuda),
            ops=(),
        )

    def run(self, track: Callable[[Sequence[Any]], Iterable[Any]] = iter) -> Results:
        return replace(self.header, ops=tuple(self._row(*chosen) for chosen in track(self._chosen)))

    def _row(self, choice: Choice, kernel: Kernel) -> Row:
        workload, on_gpu = kernel.workload, self.header.timing == MEASURED
        check = check_kernel(kernel, "gpu" if on_gpu else "emulator", macs=_CHECK_MACS)
        facts, roofline = facts_of(kernel), roofline_of(workload, self._hardware)
        times: dict[str, Any] = {}
        if check.failure is None:
            if on_gpu:
                times = {**_own_times(kernel), **_vendor_times(workload)}
                if "vendor" in times:
                    times["product_seconds"] = self._bare_seconds(kernel, times["seconds"])
            else:
                times = {"seconds": estimate_seconds(workload, kernel.gpu, kernel.config)}
        return Row(
            workload=str(workload),
            count=self._counts[workload],
            implementation=choice.implementation,
            config=choice.config,
            origin=choice.origin,
            passed=check.failure is None,
            sampled=check.sampled,
            check=str(check),
            accumulate=workload.accumulate,
            memory_bytes=workload.tensor_bytes + kernel.workspace_bytes,
            registers=facts.registers,
            shared_bytes=facts.shared_bytes,
            blocks=facts.blocks,
            occupancy=facts.occupancy,
            padding_waste=facts.padding_waste,
            **times,
            **roofline.fields(self._hardware, times.get("seconds")),
        )

    def _bare_seconds(self, kernel: Kernel, fused_seconds: float) -> float | None:
        """The time of the kernel that a build would use for the GEMM alone. None if that one fails its check."""
        bare = without_epilogue(kernel.workload)
        if bare == kernel.workload:
            return fused_seconds
        ((_, built),) = chosen_kernels([bare], kernel.gpu, self._log, kernel.cuda)
        return None if check_kernel(built, "gpu", macs=_CHECK_MACS).failure else _own_times(built)["seconds"]


def _own_times(kernel: Kernel) -> dict[str, float]:
    with StagedKernel(open_device(), kernel, large_inputs(kernel.workload, exact=False)) as staged:
        device, wall = staged.time(_BUDGET_SECONDS), staged.wall_time(_BUDGET_SECONDS)
    return {
        "seconds": device.seconds,
        "spread": device.spread,
        "wall_seconds": wall.seconds,
        "wall_spread": wall.spread,
    }


def _vendor_times(workload: Workload) -> dict[str, Any]:
    try:
        vendor = time_vendor(workload, budget_seconds=_BUDGET_SECONDS)
    except Failed as error:  # our own time still stands
        return {"vendor_note": str(error)}
    if vendor is None:
        return {"vendor_note": why_no_torch() or why_no_vendor(workload.at())}
    return {
        "vendor": vendor.library,
        "vendor_seconds": vendor.timing.seconds,
        "vendor_spread": vendor.timing.spread,
        "vendor_product_seconds": vendor.gemm_timing.seconds,
    }
