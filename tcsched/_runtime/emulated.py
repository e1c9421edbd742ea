"""The emulator as a device: a kernel's launches run on the CPU, with every check on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._errors import Failed
from tcsched._runtime.arguments import POISON, check_arrays
from tcsched._runtime.kernel import WORKSPACE, Argument, Extent, Kernel, Pointer
from tcsched.emulator._arrays import lazy_zeros
from tcsched.emulator._run import Run, run
from tcsched.emulator._tensor_map import encode_tensor_map

_ALLOCATION_ALIGNMENT = 256  # as on a GPU, so that counts of sectors repeat

# Given a launch's index and its grid: the linear indices of the blocks to run, or None for all.
BlockChoice = Callable[[int, tuple[int, int, int]], Sequence[int] | None]


@dataclass(frozen=True)
class Emulation:
    output: np.ndarray
    workspace: np.ndarray  # bytes
    runs: tuple[Run, ...]  # one for each launch, with its counters and what it wrote


def emulate(
    kernel: Kernel, inputs: Sequence[np.ndarray], *, blocks: BlockChoice | None = None, threads: int = 0
) -> Emulation:
    """Run `kernel`. With `blocks`, the output and workspace start as zeros that cost memory only where touched."""
    extents = check_arrays(kernel.workload, inputs)
    spec = kernel.workload.output
    output = lazy_zeros(spec.shape_at(extents), spec.dtype)
    workspace = lazy_zeros((max(kernel.workspace_bytes, 1),), "uint8")
    if blocks is None:
        output.view(np.uint8).fill(POISON)
        workspace.fill(POISON)
    tensors = {spec.name: output, WORKSPACE: workspace}
    for tensor, array in zip(kernel.workload.inputs, inputs, strict=True):
        tensors[tensor.name] = _as_allocation(array, list(tensors.values()))

    runs = []
    for index, launch in enumerate(kernel.launches):
        grid = launch.grid_at(extents)
        runs.append(
            run(
                kernel.ptx,
                name=launch.name,
                grid=grid,
                block=launch.block,
                shared_bytes=launch.shared_bytes,
                max_shared_bytes=kernel.gpu.shared_bytes_per_block,
                args=[_value(argument, tensors, extents) for argument in launch.args],
                memory=list(tensors.values()),
                blocks=blocks(index, grid) if blocks else None,
                threads=threads,
            )
        )
    # No poison is sure to differ from a right integer, so ask the emulator.
    if blocks is None and (missing := output.size - runs[-1].written_count(output)):
        raise Failed(f"the kernel for {kernel.workload} left {missing} of its {output.size} outputs unwritten.")
    return Emulation(output, workspace, tuple(runs))


def _as_allocation(array: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """The array as a read-only allocation of its own, copied only if it must be."""
    in_place = array.flags.c_contiguous and array.ctypes.data % _ALLOCATION_ALIGNMENT == 0
    if in_place and not any(np.may_share_memory(array, other) for other in others):
        allocation = array.view(np.ndarray)
    else:
        allocation = lazy_zeros(array.shape, array.dtype)
        allocation[...] = array
    allocation.flags.writeable = False
    return allocation


def _value(argument: Argument, tensors: Mapping[str, np.ndarray], extents: Mapping[str, int]) -> Any:
    if isinstance(argument, Extent):
        return np.int32(extents[argument.key])
    array = tensors[argument.tensor]
    if isinstance(argument, Pointer):
        return array
    return encode_tensor_map(
        argument.dtype,
        array.ctypes.data,
        argument.dims,
        argument.stride_bytes,
        argument.box,
        swizzle_bytes=argument.swizzle_bytes,
    )
