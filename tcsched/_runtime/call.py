"""Calling a kernel with NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from tcsched._base.errors import Refused, unknown
from tcsched._cuda.driver import NoGpu
from tcsched._runtime.arguments import check_arrays
from tcsched._runtime.gpu import open_device
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.staged import StagedKernel

DEVICES = ("gpu", "emulator")


class CallableKernel(Kernel):
    """Compiled code for one workload on one GPU. Call it with NumPy arrays."""

    def __call__(self, *inputs: np.ndarray, device: str = "gpu") -> np.ndarray:
        """Run on `device`, which is "gpu" or "emulator". The inputs are the operands, then the epilogue's tensors."""
        return call_kernel(self, inputs, device)


def call_kernel(kernel: Kernel, inputs: Sequence[np.ndarray], device: str = "gpu", ordinal: int = 0) -> np.ndarray:
    if device not in DEVICES:
        raise Refused(unknown("device", device, DEVICES))
    if device == "emulator":
        # A pack carries this module, but not the emulator.
        from tcsched._runtime.emulated import emulate

        return emulate(kernel, inputs).output
    check_arrays(kernel.workload, inputs)
    try:
        gpu = open_device(ordinal)
    except NoGpu as error:
        raise NoGpu(f'{error} To run the kernel on the CPU, pass device="emulator".') from None
    with StagedKernel(gpu, kernel, inputs) as staged:
        return staged.run()
