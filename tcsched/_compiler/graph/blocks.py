"""NumPy on arrays as large as a weight, a block at a time, so that what is computed on the way stays small."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tcsched._compiler.graph.deferred import DeferredArray, Weight

_BLOCK_ELEMENTS = 2**20
_ALIGNMENT = 64  # what TVM's functions assume of a tensor


def blocks_of(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that keep every axis, and together reach each element once."""
    if math.prod(shape) <= _BLOCK_ELEMENTS:
        yield (slice(None),) * len(shape)
        return
    step = max(_BLOCK_ELEMENTS // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        yield from ((slice(start, start + step), *rest) for rest in blocks_of(shape[1:]))


def parts_of(array: np.ndarray) -> Iterator[np.ndarray]:
    """Its elements in vectors of a block each, in the order in which they lie in memory."""
    flat = array.ravel("K")
    return (flat[block] for block in blocks_of([array.size]))


def elementwise(function: Callable[..., Any], arrays: Sequence[Weight], dtype: Any) -> Weight:
    """`function` of arrays that broadcast, rounded to `dtype`."""
    if any(isinstance(array, DeferredArray) for array in arrays):
        return function(*arrays).astype(dtype)
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    result = _aligned_empty(shape, np.dtype(dtype))
    for block in blocks_of(shape):
        result[block] = function(*(_part(array, block) for array in arrays))
    return result


def _part(array: np.ndarray, block: tuple[slice, ...]) -> np.ndarray:
    own = zip(block[len(block) - array.ndim :], array.shape, strict=True)
    return array[tuple(slice(None) if extent == 1 else part for part, extent in own)] if array.ndim else array


def _aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes].view(dtype).reshape(shape)
