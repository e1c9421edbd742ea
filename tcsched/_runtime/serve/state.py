"""The tensors that a loaded model keeps between calls. Kernels update them in place."""

from collections.abc import Mapping, Sequence
from typing import Any

from tcsched._base.errors import Refused
from tcsched._base.sizes import evaluate
from tcsched._cuda.driver import checked
from tcsched._cuda.tensors.layout import contiguous
from tcsched._cuda.tensors.view import View
from tcsched._runtime.model.manifest import INITIAL_STATE, Manifest
from tcsched._runtime.serve.arguments import check_sizes
from tcsched._runtime.serve.library import Library


class State:
    """An axis of the state, such as its batch, takes its size from the first call after a reset."""

    def __init__(self, cuda: Any, manifest: Manifest, library: Library) -> None:
        self._cuda, self._manifest, self._library = cuda, manifest, library
        axes = {axis for each in manifest.state for axis in each.shape if isinstance(axis, str)}
        self._is_static, self._axes = not axes, axes | manifest.growth.keys()
        self._given_sizes = {at: each.size_of for at, each in enumerate(manifest.state) if each.size_of}
        self._is_held = False
        has_values = any(each.initial is not None for each in manifest.state)
        self._initial = [each.data_ptr() for each in library.machine[INITIAL_STATE]()] if has_values else []
        self.views = self._views_at({}) if self._is_static else []
        self.reset()

    def reset(self) -> None:
        """The next call restores the tensors, on its own stream."""
        self._is_restored = False
        self._sizes = dict.fromkeys(self._manifest.growth, 0)

    def prepare(self, inputs: Sequence[View], stream: int) -> None:
        """Before a call with these inputs is enqueued."""
        sizes = self._checked_sizes(inputs) if self._axes else {}
        if not self._is_static:
            self.views = self._views_at(sizes)
        if not self._is_restored:
            for info, view in zip(self._manifest.state, self.views, strict=True):
                self._restore(view, info.initial, stream)
            self._is_restored = True
        for at, axis in self._given_sizes.items():
            checked(self._cuda.cuMemsetD32Async(self.views[at].address, sizes[axis], 1, stream), "running the model")

    def advance(self) -> None:
        """After a call that has not failed."""
        if self._axes and not self._is_held:
            self._sizes = self._sizes_after

    def hold(self, sizes: Mapping[str, int]) -> None:
        """Take calls of these sizes again and again, as a benchmark does, as if no cache grew."""
        self._sizes, self._is_held = {axis: sizes[axis] for axis in self._axes}, True

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those that may differ between calls."""
        return [] if self._is_static else [view.layout.shape for view in self.views]

    def _checked_sizes(self, inputs: Sequence[View]) -> dict[str, int]:
        """Of all axes. It notes those that the state will have after the call."""
        manifest, sizes = self._manifest, dict(self._sizes)
        for wanted, view in zip(manifest.inputs, inputs, strict=True):
            for axis, size in zip(wanted.shape or (), view.layout.shape, strict=False):
                if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                    raise Refused(
                        f"the axis {axis} of the input {wanted.name!r} has size {size}, and the model's state has "
                        f"{sizes[axis]}. To start again, call reset()."
                    )
        after = {axis: sizes[axis] for axis in self._axes}
        for axis, (length, capacity) in manifest.growth.items():
            after[axis] = evaluate(length, sizes)
            if after[axis] > capacity:
                raise Refused(
                    f"the cache is full: it holds {sizes[axis]} of {capacity} rows, and this call needs "
                    f"{after[axis]}. Call reset(), or compile the model with a longer range for the axis {axis}."
                )
        check_sizes(manifest, sizes)
        self._is_restored &= all(axis in self._sizes for axis in self._axes)  # a first call that failed fixes no size
        self._sizes_after = after
        return sizes

    def _views_at(self, sizes: Mapping[str, int]) -> list[View]:
        """A call's other buffers are numbered from 0 up."""
        layouts = (contiguous(each.dtype, each.shape_at(sizes), None) for each in self._manifest.state)
        return [self._library.staging(-1 - at, layout) for at, layout in enumerate(layouts)]

    def _restore(self, view: View, initial: int | None, stream: int) -> None:
        if nbytes := view.layout.nbytes:
            if initial is None:
                status = self._cuda.cuMemsetD8Async(view.address, 0, nbytes, stream)
            else:
                status = self._cuda.cuMemcpyDtoDAsync(view.address, self._initial[initial], nbytes, stream)
            checked(status, "restoring the model's state")
