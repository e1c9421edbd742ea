"""The inputs of a model with state, which is called once for each token: padding them, and uploading them together."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcsched._cuda.driver import checked
from tcsched._cuda.tensors.layout import contiguous
from tcsched._cuda.tensors.view import View, view_of_array
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.serve.library import Library

_ALIGNMENT = 256
_MOST_PACKED_BYTES = 256 * 1024  # of one input. Copying a larger one on the host takes longer than a copy's launch.


class StepInputs:
    def __init__(self, cuda: Any, manifest: Manifest, library: Library) -> None:
        self._cuda, self._manifest, self._library = cuda, manifest, library

    def prepared(self, inputs: Sequence[View], stream: int) -> tuple[list[View], list[int]]:
        """As the library takes them, and the places of those that now lie in the model's own memory."""
        manifest, views = self._manifest, list(inputs)
        own, small = [], []
        for at, wanted in enumerate(manifest.inputs):
            if wanted.name in manifest.padded_inputs:
                views[at] = self._padded(at, views[at], manifest.padded_inputs[wanted.name], stream)
            if views[at].layout.gpu is not None:
                own += [at] * (views[at] is not inputs[at])
            elif 0 < views[at].layout.nbytes <= _MOST_PACKED_BYTES and wanted.name not in manifest.written_inputs:
                small.append(at)
        if len(small) < 2:
            return views, own
        for at, view in zip(small, self._uploaded([views[at] for at in small], stream), strict=True):
            views[at] = view
        return views, own + small

    def _padded(self, index: int, view: View, wanted: tuple[Any, ...], stream: int) -> View:
        """With zeros, to a shape in which a name stands for the input's own size."""
        layout = view.layout
        shape = tuple(size if isinstance(size, int) else own for size, own in zip(wanted, layout.shape, strict=True))
        if shape == layout.shape:
            return view
        if layout.gpu is None:
            array = np.zeros(shape, layout.dtype)
            array[tuple(map(slice, layout.shape))] = view.to_array()
            return view_of_array(array)
        result = self._library.staging(index, contiguous(layout.dtype, shape, None))
        checked(self._cuda.cuMemsetD8Async(result.address, 0, result.layout.nbytes, stream), "padding an input")
        last = max(axis for axis, size in enumerate(shape) if size != layout.shape[axis])
        strides = [stride * layout.itemsize for stride in result.layout.strides]
        nbytes = layout.shape[last] * strides[last]
        for number, at in enumerate(np.ndindex(layout.shape[:last]) if nbytes else ()):
            target, source = result.address + int(np.dot(at, strides[:last])), view.address + number * nbytes
            checked(self._cuda.cuMemcpyDtoDAsync(target, source, nbytes, stream), "padding an input")
        return result

    def _uploaded(self, views: Sequence[View], stream: int) -> list[View]:
        """By one copy. The driver has taken the bytes of pageable memory when it returns."""
        sizes = (-(-view.layout.nbytes // _ALIGNMENT) * _ALIGNMENT for view in views)
        *offsets, total = itertools.accumulate(sizes, initial=0)
        packed = np.zeros(total, np.uint8)
        for offset, view in zip(offsets, views, strict=True):
            packed[offset : offset + view.layout.nbytes] = view.to_array().reshape(-1).view(np.uint8)
        # The state's buffers are numbered from −1 down.
        whole = self._library.staging(-1 - len(self._manifest.state), contiguous("uint8", (total,), None))
        checked(self._cuda.cuMemcpyHtoDAsync(whole.address, packed.ctypes.data, total, stream), "copying the inputs")
        return [
            View(whole.address + offset, contiguous(view.layout.dtype, view.layout.shape, whole.layout.gpu))
            for offset, view in zip(offsets, views, strict=True)
        ]
