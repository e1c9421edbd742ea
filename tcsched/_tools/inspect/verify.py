"""Checking the kernels that a build would use."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.check import check_kernel
from tcsched._tools.inspect.kernels import chosen_kernels, device_for
from tcsched._workloads.records import Workload


def verify(
    workloads: Sequence[Workload],
    gpu: Gpu,
    log: Path | None,
    device: str | None = None,
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
    cuda: int | None = None,
) -> dict[str, Any]:
    """The report of `tcsched verify --json`. With no `device`, the GPU is used if it can run the kernels."""
    chosen = chosen_kernels(workloads, gpu, log, cuda)
    local = "it was asked for." if device == "emulator" else device_for([kernel for _, kernel in chosen])
    if isinstance(local, str) and device == "gpu":
        raise Refused(f"{local} --device emulator checks on the CPU.")
    device = "emulator" if isinstance(local, str) else "gpu"
    ops = []
    for choice, kernel in track(chosen):
        check = check_kernel(kernel, device)
        ops.append(
            {
                "workload": str(kernel.workload),
                "implementation": choice.implementation,
                "config": choice.config,
                "origin": choice.origin,
                "passed": check.failure is None,
                "sampled": check.sampled,
                "outputs_checked": check.outputs_checked,
                "outputs_total": check.outputs_total,
                "result": str(check),
            }
        )
    return {
        "gpu": gpu.name,
        "device": device,
        "device_note": f"the emulator, since {local}" if isinstance(local, str) else f"the {local.name}.",
        "passed": all(op["passed"] for op in ops),
        "sampled": any(op["sampled"] for op in ops),
        "ops": ops,
    }
