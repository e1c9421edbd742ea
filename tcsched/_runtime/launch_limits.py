"""What the driver asks of any launch. Each template's rules should refuse a config before it comes to this."""

import math

from tcsched._base.dtypes import itemsize
from tcsched._cuda.gpus import MAX_GRID_X, MAX_THREADS_PER_BLOCK, Gpu
from tcsched._runtime.program import Launch, TensorMap

MAX_TMA_BOX = 256  # elements along each dimension
MAX_TMA_RANK = 5
_MAX_GRID = (MAX_GRID_X, 65535, 65535)
_MAX_CLUSTER, _CLUSTERS_FROM = 8, 90  # a larger cluster is not portable
_MAX_TMA_DIM, _TMA_STRIDES_BELOW, _TMA_ALIGNMENT = 2**32, 2**40, 16


def why_cannot_launch(launch: Launch[int], gpu: Gpu) -> str | None:
    if not all(1 <= size <= most for size, most in zip(launch.grid, _MAX_GRID, strict=True)):
        return f"its grid is {launch.grid}, and a grid is at most {_MAX_GRID}."
    if (threads := math.prod(launch.block)) > MAX_THREADS_PER_BLOCK:
        return f"it needs {threads} threads, and a block has at most {MAX_THREADS_PER_BLOCK}."
    if launch.shared_bytes > gpu.shared_bytes_per_block:
        return f"it needs {launch.shared_bytes} bytes of shared memory, and {gpu} has {gpu.shared_bytes_per_block}."
    if (launch.cluster > 1 or launch.programmatic) and gpu.capability < _CLUSTERS_FROM:
        return f"clusters and programmatic launches need sm_{_CLUSTERS_FROM}, and {gpu} is {gpu.arch}."
    if launch.cluster > _MAX_CLUSTER or launch.grid[0] % launch.cluster:
        return f"its grid is {launch.grid} in clusters of {launch.cluster}; a cluster divides it, up to {_MAX_CLUSTER}."
    reasons = (_why_cannot_encode(arg) for arg in launch.args if isinstance(arg, TensorMap))
    return next(filter(None, reasons), None)


def _why_cannot_encode(tensor_map: TensorMap[int]) -> str | None:
    name, dims, box = tensor_map.tensor, tensor_map.dims, tensor_map.box
    if len(dims) > MAX_TMA_RANK or not all(1 <= dim <= _MAX_TMA_DIM for dim in dims):
        return f"TMA takes up to {MAX_TMA_RANK} dimensions of up to {_MAX_TMA_DIM:,}, and {name} has {dims}."
    if any(stride % _TMA_ALIGNMENT or stride >= _TMA_STRIDES_BELOW for stride in tensor_map.stride_bytes):
        return f"TMA cannot take the strides of {name}, which are {tensor_map.stride_bytes} bytes."
    if not all(1 <= size <= MAX_TMA_BOX for size in box):
        return f"the TMA box of {name} is {box}, and each side is at most {MAX_TMA_BOX}."
    line_bytes = box[0] * itemsize(tensor_map.dtype)
    if line_bytes % _TMA_ALIGNMENT or line_bytes > (tensor_map.swizzle_bytes or line_bytes):
        return f"the TMA box of {name} has lines of {line_bytes} bytes, which do not suit its swizzle."
    return None
