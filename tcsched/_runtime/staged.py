"""A kernel on a GPU together with copies of its NumPy inputs, ready to be run and timed."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from tcsched._base.errors import Failed
from tcsched._base.sizes import round_up
from tcsched._runtime.arguments import POISON, check_arrays
from tcsched._runtime.gpu import Device
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.launcher import LoadedKernel
from tcsched._runtime.timing import Call, Timing, time_calls, wall_time

_GUARD_BYTES = 256  # at least this much poison follows each tensor, and each starts on a multiple of it


class StagedKernel(contextlib.ExitStack):
    """Use it in a `with` block, which frees what it holds."""

    def __init__(self, device: Device, kernel: Kernel, inputs: Sequence[np.ndarray]) -> None:
        super().__init__()
        self._device, self._kernel, self._inputs = device, kernel, inputs
        self._extents = check_arrays(kernel.workload, inputs)
        self._names = [tensor.name for tensor in kernel.tensors]
        self._sizes = [tensor.nbytes_at(self._extents) for tensor in kernel.tensors]
        self._offsets = [0]
        for size in self._sizes:
            self._offsets.append(round_up(self._offsets[-1] + size + _GUARD_BYTES, _GUARD_BYTES))
        self._total_bytes = self._offsets.pop()

    def __enter__(self) -> "StagedKernel":
        with contextlib.ExitStack() as held:
            self._loaded = LoadedKernel(self._device, self._kernel)
            held.callback(self._loaded.unload)
            self._base = self._allocate(held)
            self._device.fill(self._base, POISON, self._total_bytes)
            for offset, array in zip(self._offsets, self._inputs, strict=False):
                self._device.upload(self._base + offset, array)
            self.push(held.pop_all())
        return self

    def run(self) -> np.ndarray:
        """Launch once on a poisoned output, and fetch it and the updated inputs. Fails on a write just past an end."""
        index, spec = len(self._inputs), self._kernel.workload.output
        output = self._base + self._offsets[index]
        self._device.fill(output, POISON, self._total_bytes - self._offsets[index])
        self._call_at(self._base)()
        self._device.synchronize()
        for number, (name, offset, size) in enumerate(zip(self._names, self._offsets, self._sizes, strict=True)):
            if name in self._kernel.workload.updated:
                array = self._inputs[number]
                array[...] = self._device.download(self._base + offset, array.shape, array.dtype.name)
            elif number < index:
                continue
            if (self._device.download(self._base + offset + size, (_GUARD_BYTES,), "uint8") != POISON).any():
                raise Failed(f"the kernel for {self._kernel.workload} wrote past the end of {name}.")
        return self._device.download(output, spec.shape_at(self._extents), spec.dtype)

    def time(self, budget_seconds: float = 0.05) -> Timing:
        """The time of one call with a cold L2, from about `budget_seconds` of samples.

        Counters are cleared only beforehand, as a model clears them once for all its kernels.
        """
        with contextlib.ExitStack() as copies:

            def call_on_copy(index: int) -> Call:
                base = self._allocate(copies) if index else self._base
                if index:
                    self._device.copy(base, self._base, self._total_bytes)
                elif self._kernel.program.counters:
                    self._call_at(base)()
                return self._call_at(base, again=True)

            return time_calls(self._device, call_on_copy, budget_seconds=budget_seconds)

    def wall_time(self, budget_seconds: float = 0.05) -> Timing:
        return wall_time(self._device, self._call_at(self._base), budget_seconds=budget_seconds)

    def _allocate(self, held: contextlib.ExitStack) -> int:
        base = self._device.allocate(self._total_bytes)
        held.callback(self._device.free, base)
        return base

    def _call_at(self, base: int, *, again: bool = False) -> Call:
        addresses = [base + offset for offset in self._offsets]
        extents = tuple(self._extents.values())
        return functools.partial(self._loaded.launch, addresses, self._device.stream, extents, again=again)
