"""What happens to one compiled candidate inside a worker: it is checked, and then timed if a real GPU is there."""

import functools
import statistics
from typing import NamedTuple

import numpy as np

from tcsched._base.errors import Failed
from tcsched._cuda.driver import CudaError
from tcsched._runtime.check import check_kernel, large_inputs
from tcsched._runtime.gpu import open_device
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.staged import StagedKernel
from tcsched._search.log.record import CRASH, FAULT, OK, WRONG
from tcsched._workloads.records import Workload

_EMULATED_MACS = 2**27  # for each input; a larger workload is sampled
_FINAL_TIMINGS = 3
# The driver's words for what only a kernel can have done. Other errors, such as a lack of memory, are the machine's.
_KERNEL_FAULTS = (
    "ILLEGAL_",
    "MISALIGNED_ADDRESS",
    "INVALID_PC",
    "INVALID_ADDRESS_SPACE",
    "STACK_ERROR",
    "LAUNCH_FAILED",
)


class Outcome(NamedTuple):
    status: str
    detail: str | None = None
    seconds: float | None = None  # only from a real GPU
    spread: float | None = None
    samples: int = 0


def open_gpu() -> None:
    open_device().synchronize()


def emulator_trial(kernel: Kernel, final: bool) -> Outcome:
    failure = check_kernel(kernel, "emulator", macs=_EMULATED_MACS).failure
    return Outcome(WRONG, failure) if failure else Outcome(OK)


def gpu_trial(kernel: Kernel, final: bool) -> Outcome:
    """A `final` trial is of a kernel that has passed before: it is only timed, and for longer."""
    try:
        if not final and (failure := check_kernel(kernel, "gpu").failure):
            return Outcome(WRONG, failure)
        device = open_device()
        if device.info.is_mock:
            return Outcome(OK)
        with StagedKernel(device, kernel, _timing_inputs(kernel.workload.at())) as staged:
            timings = [staged.time() for _ in range(_FINAL_TIMINGS if final else 1)]
    except Failed as error:
        is_kernels = isinstance(error, CudaError) and any(word in str(error) for word in _KERNEL_FAULTS)
        return Outcome(FAULT if is_kernels else CRASH, str(error))
    seconds = statistics.median(timing.seconds for timing in timings)
    spread = max(timing.spread for timing in timings)
    return Outcome(OK, None, seconds, round(spread, 4), sum(timing.samples for timing in timings))


@functools.lru_cache(maxsize=1)
def _timing_inputs(workload: Workload) -> list[np.ndarray]:
    # Random, since a GPU draws less power and so runs faster on zeros or small integers.
    return large_inputs(workload, exact=False)
