"""The kernels that a build would use, and where they can run."""

from collections.abc import Sequence
from pathlib import Path

from tcsched._base.errors import Refused
from tcsched._cuda.driver import LocalDevice, local_device
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.build import build_kernels
from tcsched._kernels.toolchain.choice import choose_cuda
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.launcher import require_fit
from tcsched._search.strategy.choice import Choice, choose
from tcsched._workloads.records import Workload


def chosen_kernels(
    workloads: Sequence[Workload], gpu: Gpu, log: Path | None, cuda: int | None = None
) -> list[tuple[Choice, Kernel]]:
    cuda = choose_cuda(cuda, gpu.arch)
    choices = [choose(workload, gpu, log) for workload in workloads]
    pairs = zip(workloads, choices, strict=True)
    kernels = build_kernels(((workload, gpu, choice.config, choice.origin) for workload, choice in pairs), cuda)
    return list(zip(choices, kernels, strict=True))


def device_for(kernels: Sequence[Kernel]) -> LocalDevice | str:
    """This machine's GPU if it can run all of these kernels, or else the reason why not."""
    try:
        device = local_device()
        for kernel in kernels:
            require_fit(kernel, device)
    except Refused as error:
        return str(error)
    return device
