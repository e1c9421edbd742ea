"""Checks on a kernel's inputs, the same for every device."""

from collections.abc import Sequence

import numpy as np

from tcsched._base.errors import Refused
from tcsched._base.sizes import bind
from tcsched._workloads.records import TensorSpec, Workload

ALIGNMENT = 16  # of every tensor's address, in bytes
POISON = 0xFF  # what outputs and workspaces start as: NaN in float16 and float32


def check_arrays(workload: Workload, inputs: Sequence[np.ndarray]) -> dict[str, int]:
    """Refuses inputs of the wrong number, kind, dtype or shape. Returns the run-time extents."""
    if len(inputs) != len(workload.inputs):
        names = ", ".join(tensor.name for tensor in workload.inputs)
        raise Refused(f"{workload} takes {len(workload.inputs)} inputs ({names}), not {len(inputs)}.")
    for tensor, array in zip(workload.inputs, inputs, strict=True):
        if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
            raise Refused(
                f"{tensor.name} must be a plain NumPy array, not {type(array).__name__}. "
                "For tensors on a GPU, use tcsched.dense, tcsched.batch_matmul, tcsched.conv2d or tcsched.attention."
            )
        if array.dtype != tensor.dtype:
            raise Refused(
                f"{tensor.name} is {array.dtype}, but {workload} takes {tensor.dtype}. Nothing is converted "
                f"unasked: if the change of values is acceptable, pass {tensor.name}.astype('{tensor.dtype}')."
            )
        if tensor.name in workload.updated and not array.flags.writeable:
            raise Refused(f"{tensor.name} is read-only, but {workload} writes to it.")
    return extents_of(workload, [array.shape for array in inputs])


def require_extents_in_shapes(workload: Workload) -> None:
    """Only an operator, which sees the views, knows the length of a tensor that has a pitch and its heads first."""
    dims = {str(size) for tensor in workload.inputs for size in tensor.shape}
    for key in (key for key in workload.dynamic if key not in dims):
        raise Refused(
            f"no tensor's shape gives {key} in {workload}: with a pitch, a run-time length needs layout=BSHD."
        )


def extents_of(workload: Workload, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The run-time extents that the inputs' shapes give, in the order of `workload.dynamic`. Refuses a misfit."""
    found: dict[str, int] = {}
    for tensor, shape in zip(workload.inputs, shapes, strict=True):
        if len(shape) != len(tensor.shape):
            raise _misfit(workload, tensor, shape, found)
        for size, given in zip(tensor.shape, shape, strict=True):
            if str(size) in workload.dynamic:
                found.setdefault(str(size), given)
            if given != bind(size, found):
                raise _misfit(workload, tensor, shape, found)
    workload.at(**found)  # refuses extents that are out of range
    return {key: found[key] for key in workload.dynamic}


def _misfit(workload: Workload, tensor: TensorSpec, shape: Sequence[int], found: dict[str, int]) -> Refused:
    wanted = ", ".join(f"{size}={found[str(size)]}" if str(size) in found else str(size) for size in tensor.shape)
    return Refused(f"{tensor.name} has shape {list(shape)}, but {workload} takes [{wanted}].")
