"""The emulator as the Python host's device: a kernel's launches run on the CPU, with every check on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._base.errors import Failed
from tcsched._runtime.arguments import POISON, check_arrays
from tcsched._runtime.host import Enqueue, Host
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.program import COUNTER_BYTES, COUNTERS, WORKSPACE, Argument, Launch, Pointer, Scalar
from tcsched.emulator._arrays import lazy_zeros
from tcsched.emulator._run import Run, run
from tcsched.emulator._stream import Stream
from tcsched.emulator._tensor_map import encode_tensor_map

_ALLOCATION_ALIGNMENT = 256  # as on a GPU, so that counts of sectors repeat

# Given a launch's index and its grid: the linear indices of the blocks to run, each with its cluster, or None for all.
BlockChoice = Callable[[int, tuple[int, int, int]], Sequence[int] | None]


@dataclass(frozen=True)
class Emulation:
    output: np.ndarray
    workspace: np.ndarray  # bytes
    runs: tuple[Run, ...]  # one for each launch, with its counters and what it wrote


def emulate(
    kernel: Kernel,
    inputs: Sequence[np.ndarray],
    *,
    blocks: BlockChoice | None = None,
    threads: int = 0,
    extents: dict[str, int] | None = None,
    initial_output: np.ndarray | None = None,
) -> Emulation:
    """Run `kernel`. With `blocks`, the output and workspace start as zeros that cost memory only where touched.

    The inputs' shapes are checked, and give the run-time extents, unless the caller has checked them and gives those.
    `initial_output` is for running only the later launches of a kernel.
    """
    extents = extents or check_arrays(kernel.workload, inputs)
    spec = kernel.workload.output
    output = lazy_zeros(spec.shape_at(extents), spec.dtype)
    partial_bytes = kernel.workspace.nbytes_at(extents) - kernel.program.counters * COUNTER_BYTES
    workspace = lazy_zeros((max(partial_bytes, 1),), "uint8")
    if blocks is None:
        output.view(np.uint8).fill(POISON)
        workspace.fill(POISON)
    if initial_output is not None:
        output[...] = initial_output
    # They are an allocation of their own, so that an overrun of the partial sums is caught, and one of the counters.
    counters = lazy_zeros((max(kernel.program.counters, 1),), "uint32")
    tensors = {spec.name: output, WORKSPACE: workspace, COUNTERS: counters}
    given = {tensor.name: array for tensor, array in zip(kernel.workload.inputs, inputs, strict=True)}
    for name, array in given.items():
        tensors[name] = _as_allocation(array, list(tensors.values()), is_written=name in kernel.workload.updated)
    host = _EmulatedKernel(kernel, tensors, blocks, threads)
    host.launch([tensors[tensor.name].ctypes.data for tensor in kernel.tensors], extents=tuple(extents.values()))
    for name in kernel.workload.updated:
        given[name][...] = tensors[name]
    # No poison is sure to differ from a right integer, so ask the emulator.
    is_whole = blocks is None and initial_output is None
    if is_whole and (missing := output.size - max(run.written_count(output) for run in host.runs)):
        raise Failed(f"the kernel for {kernel.workload} left {missing} of its {output.size} outputs unwritten.")
    if blocks is None and counters.any():
        raise Failed(f"the kernel for {kernel.workload} did not take its counters back to zero.")
    return Emulation(output, workspace, tuple(host.runs))


class _EmulatedKernel(Host):
    """The emulator plays the GPU that the kernel was built for. It is given whole arrays, to know their bounds."""

    def __init__(
        self, kernel: Kernel, tensors: Mapping[str, np.ndarray], blocks: BlockChoice | None, threads: int
    ) -> None:
        super().__init__(kernel, kernel.gpu.sms)
        self._tensors, self._blocks, self._threads = tensors, blocks, threads
        self._stream = Stream()
        self.runs: list[Run] = []

    def _clear_counters(self, address: int, stream: int) -> None:
        self._tensors[COUNTERS].fill(0)

    def _prepare(self, launch: Launch[int]) -> Enqueue:
        def enqueue(_addresses: Sequence[int], _stream: int) -> None:
            finished = run(
                self.kernel.ptx,
                name=launch.name,
                grid=launch.grid,
                block=launch.block,
                shared_bytes=launch.shared_bytes,
                cluster=launch.cluster if launch.cluster > 1 else None,
                stream=self._stream,
                programmatic=launch.programmatic,
                args=[_value(argument, self._tensors) for argument in launch.args],
                memory=list(self._tensors.values()),
                max_shared_bytes=self.kernel.gpu.shared_bytes_per_block,
                blocks=self._blocks(len(self.runs), launch.grid) if self._blocks else None,
                threads=self._threads,
            )
            self.runs.append(finished)

        return enqueue


def _as_allocation(array: np.ndarray, others: Sequence[np.ndarray], *, is_written: bool) -> np.ndarray:
    """The array as an allocation of its own, copied only if it must be."""
    in_place = array.flags.c_contiguous and array.ctypes.data % _ALLOCATION_ALIGNMENT == 0
    if in_place and not any(np.may_share_memory(array, other) for other in others):
        allocation = array.view(np.ndarray)
    else:
        allocation = lazy_zeros(array.shape, array.dtype)
        allocation[...] = array
    allocation.flags.writeable = is_written
    return allocation


def _value(argument: Argument, tensors: Mapping[str, np.ndarray]) -> Any:
    if isinstance(argument, Scalar):
        return np.dtype(argument.dtype).type(argument.value)
    array = tensors[argument.tensor]
    if isinstance(argument, Pointer):
        return array
    return encode_tensor_map(
        argument.dtype,
        array.ctypes.data + argument.offset_bytes,
        argument.dims,
        argument.stride_bytes,
        argument.box,
        swizzle_bytes=argument.swizzle_bytes,
    )
