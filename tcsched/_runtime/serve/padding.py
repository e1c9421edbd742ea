"""Padding an input with zeros, for a model that takes it at one size however long its cache is."""

from typing import Any

import numpy as np

from tcsched._cuda.driver import checked
from tcsched._cuda.tensors.layout import contiguous
from tcsched._cuda.tensors.view import View, view_of_array
from tcsched._runtime.serve.library import Library


def padded(cuda: Any, library: Library, index: int, view: View, shape: tuple[Any, ...], stream: int) -> View:
    """The model's input of this index, at `shape`, in which a name stands for the input's own size."""
    own = view.layout
    shape = tuple(size if isinstance(size, int) else given for size, given in zip(shape, own.shape, strict=True))
    if shape == own.shape:
        return view
    if own.gpu is None:
        array = np.zeros(shape, own.dtype)
        array[tuple(map(slice, own.shape))] = view.to_array()
        return view_of_array(array)
    result = library.staging(index, contiguous(own.dtype, shape, None))
    checked(cuda.cuMemsetD8Async(result.address, 0, result.layout.nbytes, stream), "padding an input")
    last = max(axis for axis, size in enumerate(shape) if size != own.shape[axis])
    run_bytes = own.shape[last] * result.layout.strides[last] * own.itemsize
    for number, at in enumerate(np.ndindex(own.shape[:last]) if run_bytes else ()):
        target = result.address + int(np.dot(at, result.layout.strides[:last])) * own.itemsize
        checked(
            cuda.cuMemcpyDtoDAsync(target, view.address + number * run_bytes, run_bytes, stream), "padding an input"
        )
    return result
